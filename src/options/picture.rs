//! Image preprocessing options (resize, letterbox, centre crop, normalisation), and the geometry of a letterbox.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};
use crate::graph::ResizeFilter;

/// Makes an input take `u8` images `[N,height,width,channel]`: see [`ModelSpec::picture`](crate::ModelSpec::picture).
///
/// The model's device resizes the images, reorders their channels, and computes `(pixel - mean) * scale`. By default they are
/// resized as by OpenCV, which most detectors want. Most classifiers want a [`filter`](Self::filter) of Pillow's.
///
/// ```
/// use vkserve::{ModelSpec, Picture, ResizeFilter};
///
/// let picture = Picture::new().size(640, 640).letterbox(114).scale([1.0 / 255.0]);
/// let spec = ModelSpec::file("yolo11n.onnx").picture("images", picture);
///
/// let picture = Picture::new().size(224, 224).filter(ResizeFilter::PillowBicubic).center_crop(256);
/// let picture = picture.mean([123.675, 116.28, 103.53]).scale([58.395, 57.12, 57.375].map(f32::recip));
/// let spec = ModelSpec::file("dinov2.onnx").picture("pixel_values", picture);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Picture {
    /// Width and height.
    pub(crate) size: Option<(usize, usize)>,
    /// The grey of a letterbox's bars.
    pub(crate) letterbox_grey: Option<u8>,
    pub(crate) filter: ResizeFilter,
    /// The length that the shorter side is resized to before a centre crop.
    pub(crate) shorter_side: Option<usize>,
    pub(crate) crop_rounding: Option<CropRounding>,
    pub(crate) swap_red_and_blue: bool,
    pub(crate) mean: Vec<f32>,
    pub(crate) scale: Vec<f32>,
    pub(crate) channels_last: bool,
}

impl Picture {
    /// The defaults: the model gets pixels from 0 to 255, stretched to its input size if that is fixed.
    pub fn new() -> Self {
        Self {
            size: None,
            letterbox_grey: None,
            filter: ResizeFilter::default(),
            shorter_side: None,
            crop_rounding: None,
            swap_red_and_blue: false,
            mean: vec![0.0],
            scale: vec![1.0],
            channels_last: false,
        }
    }

    /// The size that the model sees. The default is the model's own size where that is fixed, and otherwise the image's.
    pub fn size(mut self, width: usize, height: usize) -> Self {
        self.size = Some((width, height));
        self
    }

    /// Keeps an image's aspect ratio, and centres it between bars whose channels all hold `grey`. [`Letterbox`] maps
    /// the model's detections back to the image.
    pub fn letterbox(mut self, grey: u8) -> Self {
        self.letterbox_grey = Some(grey);
        self
    }

    /// The filter that resizes images. The default is OpenCV's bilinear filter, which does not antialias.
    pub fn filter(mut self, filter: ResizeFilter) -> Self {
        self.filter = filter;
        self
    }

    /// Keeps an image's aspect ratio, resizes its shorter side to `shorter_side` pixels, and cuts the size that the
    /// model sees out of the middle. The longer side is rounded down, as in transformers and torchvision.
    pub fn center_crop(mut self, shorter_side: usize) -> Self {
        self.shorter_side = Some(shorter_side);
        self
    }

    /// Sets how a [`center_crop`](Self::center_crop) is placed when it removes an odd number of pixels.
    pub fn crop_rounding(mut self, rounding: CropRounding) -> Self {
        self.crop_rounding = Some(rounding);
        self
    }

    /// Exchanges the first and third channels, for RGB images and a BGR model or the reverse.
    pub fn swap_red_and_blue(mut self, swap: bool) -> Self {
        self.swap_red_and_blue = swap;
        self
    }

    /// The mean to subtract, on the scale of 0 to 255: one number, or one for each channel in the model's order.
    pub fn mean(mut self, mean: impl Into<Vec<f32>>) -> Self {
        self.mean = mean.into();
        self
    }

    /// The factor to multiply by after subtracting the mean: one number, or one for each channel in the model's order.
    pub fn scale(mut self, scale: impl Into<Vec<f32>>) -> Self {
        self.scale = scale.into();
        self
    }

    /// Declares that the model's own input is NHWC, `[N,height,width,channel]`. The default is NCHW.
    pub fn channels_last(mut self, last: bool) -> Self {
        self.channels_last = last;
        self
    }
}

impl Default for Picture {
    fn default() -> Self {
        Self::new()
    }
}

/// How [`Picture::center_crop`] rounds a left or top margin that ends in half a pixel.
///
/// The text form is `transformers` or `torchvision`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CropRounding {
    /// Down, as the image processors of transformers do.
    #[default]
    Transformers,
    /// To the even number, as torchvision's `CenterCrop` does.
    Torchvision,
}

/// Implements `Display` and `FromStr` for an enum, from the name of each variant.
macro_rules! named_variants {
    ($type:ident { $($variant:ident => $name:literal),+ }) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)+
                })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(error!(InvalidInput, "{text:?} is not {}", [$($name),+].join(" or "))),
                }
            }
        }
    };
}

named_variants!(CropRounding { Transformers => "transformers", Torchvision => "torchvision" });
named_variants!(ResizeFilter {
    OpenCvBilinear => "opencv_bilinear", PillowBilinear => "pillow_bilinear", PillowBicubic => "pillow_bicubic"
});

/// Where [`Picture::letterbox`] puts an image in the model's input frame, in pixels.
///
/// ```
/// let letterbox = vkserve::Letterbox::new((1280, 720), (640, 640));
/// assert_eq!((letterbox.left, letterbox.top, letterbox.width, letterbox.height), (0, 140, 640, 360));
/// assert_eq!(letterbox.to_picture(320.0, 140.0), (640.0, 0.0));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Letterbox {
    /// The width of the left bar.
    pub left: usize,
    /// The height of the top bar.
    pub top: usize,
    /// The image's width in the frame.
    pub width: usize,
    /// The image's height in the frame.
    pub height: usize,
    /// The image's own width and height.
    picture: (usize, usize),
}

impl Letterbox {
    /// Places a `picture` in a `frame`, each given as width and height.
    pub fn new(picture: (usize, usize), frame: (usize, usize)) -> Self {
        let (image_width, image_height) = picture;
        let (frame_width, frame_height) = frame;
        // Scales `side` by `to / from`, rounds it, and keeps it between 1 and `limit`.
        let scale = |side: usize, to: usize, from: usize, limit: usize| {
            let from = from.max(1) as u128;
            let scaled = (side as u128 * to as u128 + from / 2) / from;
            scaled.max(1).min(limit as u128) as usize
        };
        let width = scale(image_width, frame_height, image_height, frame_width);
        let height = scale(image_height, frame_width, image_width, frame_height);
        Self { left: (frame_width - width) / 2, top: (frame_height - height) / 2, width, height, picture }
    }

    /// Maps a point of the frame to the image. A point on a bar maps to a point outside the image.
    pub fn to_picture(&self, x: f32, y: f32) -> (f32, f32) {
        let map = |at: f32, bar: usize, from: usize, to: usize| (at - bar as f32) * to as f32 / from as f32;
        (map(x, self.left, self.width, self.picture.0), map(y, self.top, self.height, self.picture.1))
    }
}
