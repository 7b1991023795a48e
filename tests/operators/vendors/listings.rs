//! Reads a compiled pipeline: its assembly for how it rounds, and Mesa's intermediate form, NIR, for what it preserves.

use std::collections::HashSet;

use vkserve::testing::vulkan::CompilerListing;

use super::drivers::Driver;

/// NIR's additions and comparisons. Products are left out, since a compiler adds some of its own.
const MUST_KEEP_NAN: [&str; 9] = ["fadd", "fsub", "ffma", "feq", "fneu", "flt", "fltu", "fge", "fgeu"];
/// The shaders that give masked scores minus infinity, by the start of their names.
const MASK_WITH_INFINITY: [&str; 2] = ["softmax", "flash_attention"];

pub struct Compiled<'a> {
    driver: Driver,
    nir: &'a str,
    assembly: &'a str,
}

/// One line of NIR, such as `32 %7 = fadd %5, %6 // preserve:sz,inf,nan`.
struct Operation<'a> {
    name: &'a str,
    line: &'a str,
}

impl Operation<'_> {
    /// The numbers of its result, and then of its operands.
    fn values(&self) -> impl Iterator<Item = u32> {
        self.line.split('%').skip(1).filter_map(|rest| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok())
    }

    fn gives_a_finite_value(&self) -> bool {
        let is_finite_constant = self.name == "load_const" && !self.line.contains("inf") && !self.line.contains("nan");
        is_finite_constant || self.name == "u2f32" || self.name == "i2f32"
    }

    fn preserves(&self, what: &str) -> bool {
        self.line.split_once("preserve:").is_some_and(|(_, flags)| flags.split([',', ' ']).any(|flag| flag == what))
    }

    fn has_an_infinite_operand(&self) -> bool {
        self.line.contains("(inf)") || self.line.contains("(-inf)")
    }
}

#[derive(Debug, PartialEq)]
enum Rounding {
    Nearest,
    Other,
}

impl<'a> Compiled<'a> {
    pub fn new(driver: Driver, listings: &'a [CompilerListing]) -> Self {
        let text = |name: &str| {
            let listing = listings.iter().find(|listing| listing.name == name);
            listing.unwrap_or_else(|| panic!("{driver:?} gave no listing named {name}")).text.as_str()
        };
        match driver {
            Driver::Radv => Self { driver, nir: text("NIR Shader(s)"), assembly: text("Assembly") },
            Driver::Nvk => Self { driver, nir: text("NIR shader"), assembly: text("NAK assembly") },
            Driver::Turnip => Self { driver, nir: text("Final NIR"), assembly: text("IR3 Assembly") },
        }
    }

    pub fn has_operation(&self, name: &str) -> bool {
        self.operations().any(|operation| operation.name == name)
    }

    /// Lists the faults of this pipeline of `shader`, with one example of each kind.
    pub fn faults(&self, shader: &str) -> Vec<String> {
        [self.wrong_rounding(), self.undeclared_special_values(), self.lost_infinity(shader)]
            .into_iter()
            .flatten()
            .collect()
    }

    fn operations(&self) -> impl Iterator<Item = Operation<'a>> {
        self.nir.lines().filter_map(|line| {
            let name = line.split_once(" = ")?.1.split([' ', '.']).next()?;
            Some(Operation { name, line: line.trim() })
        })
    }

    fn wrong_rounding(&self) -> Option<String> {
        let rounds = |line: &&str, how: Rounding| rounding_to_f16(self.driver, line) == Some(how);
        if let Some(line) = self.assembly.lines().find(|line| rounds(line, Rounding::Other)) {
            return Some(format!(
                "it does not round to nearest in `{}`",
                Vec::from_iter(line.split_whitespace()).join(" ")
            ));
        }
        // A newer compiler may spell its instructions otherwise, and that must not pass unread.
        let narrows = self.operations().any(|it| it.name.starts_with("f2f16") || it.name.starts_with("pack_half"));
        let is_read = self.assembly.lines().any(|line| rounds(&line, Rounding::Nearest));
        (narrows && !is_read).then(|| "it converts to f16 by an instruction that this test does not know".into())
    }

    fn undeclared_special_values(&self) -> Option<String> {
        // Mesa drops the declaration where it can prove that the operands are finite.
        let finite = self.operations().filter(Operation::gives_a_finite_value);
        let finite: HashSet<_> = finite.filter_map(|operation| operation.values().next()).collect();
        let is_safe = |operation: &Operation| {
            let keeps_infinity = operation.preserves("inf") || !operation.has_an_infinite_operand();
            (operation.preserves("nan") && keeps_infinity) || operation.values().skip(1).all(|it| finite.contains(&it))
        };
        let operation = self.operations().find(|it| MUST_KEEP_NAN.contains(&it.name) && !is_safe(it))?;
        Some(format!("it may take its numbers for finite in `{}`", operation.line))
    }

    fn lost_infinity(&self, shader: &str) -> Option<String> {
        let masks = MASK_WITH_INFINITY.iter().any(|start| shader.starts_with(start));
        let is_kept = self.assembly.contains("ff800000") || self.assembly.contains("-inf");
        (masks && !is_kept).then(|| "its minus infinity was optimised away".into())
    }
}

/// Returns the rounding of a line of assembly, if it converts to f16 or sets the rounding mode for that.
fn rounding_to_f16(driver: Driver, line: &str) -> Option<Rounding> {
    let word = |is_wanted: fn(&str) -> bool| line.split_whitespace().find(|word| is_wanted(word));
    let is_nearest = match driver {
        // A shader starts in the mode for nearest. Only instructions with `rtz` in their name ignore the mode.
        Driver::Radv if line.contains("s_round_mode") || line.contains("HW_REG_MODE") => false,
        Driver::Radv => {
            !word(|it| it.contains("f16_f32") || it.contains("mixlo_f16") || it.contains("mixhi_f16"))?.contains("rtz")
        }
        Driver::Nvk => {
            let instruction = word(|it| it.starts_with("f2fp.") || it.starts_with("f2f.") && it.contains(".f16.f32"))?;
            instruction == "f2fp.pack_ab" || instruction.ends_with(".re")
        }
        Driver::Turnip if narrows_its_result(line) => false,
        Driver::Turnip => line.split_once("cov.f32f16")?.1.contains("(even)"),
    };
    Some(if is_nearest { Rounding::Nearest } else { Rounding::Other })
}

/// Returns whether a line of Adreno's assembly computes on full registers and writes a half register, which truncates.
fn narrows_its_result(line: &str) -> bool {
    // Modifiers stand in brackets, before the instruction and before each operand.
    let mut words = line.split_whitespace().filter_map(|word| word.rsplit(')').next()).filter(|word| !word.is_empty());
    let is_float_arithmetic = words.next().is_some_and(|word| word.ends_with(".f") || word.ends_with(".f32"));
    let writes_a_half = words.next().is_some_and(|word| word.starts_with("hr"));
    is_float_arithmetic && writes_a_half && words.any(|word| word.starts_with('r'))
}

#[test]
fn conversions_that_truncate_are_told_from_those_that_round() {
    use Rounding::{Nearest, Other};
    for (driver, line, expected) in [
        (Driver::Radv, "v_cvt_f16_f32_e32 v1, v2", Some(Nearest)),
        (Driver::Radv, "v_fma_mixhi_f16 v1, v2, v3, v4", Some(Nearest)),
        (Driver::Radv, "v_cvt_pk_rtz_f16_f32_e32 v1, v2, v3", Some(Other)),
        (Driver::Radv, "v_cvt_pkrtz_f16_f32 v1, v2, v3", Some(Other)),
        (Driver::Radv, "s_round_mode 0xc", Some(Other)),
        (Driver::Radv, "v_cvt_f32_f16_e32 v1, v2", None),
        (Driver::Nvk, "r1 = f2fp.pack_ab r2, r3", Some(Nearest)),
        (Driver::Nvk, "r1 = f2f.f16.f32.re r2", Some(Nearest)),
        (Driver::Nvk, "r1 = f2fp.pack_ab.rz r2, r3", Some(Other)),
        (Driver::Nvk, "r1 = f2f.f16.f32.rz r2", Some(Other)),
        (Driver::Nvk, "r1 = f2f.f32.f16.re r2", None),
        (Driver::Turnip, "(rpt1)cov.f32f16 (even)hr1.x, r2.x", Some(Nearest)),
        (Driver::Turnip, "cov.f32f16 hr1.x, r2.x", Some(Other)),
        (Driver::Turnip, "(sy)mad.f32 hr1.x, c2.x, r3.x, (last)r4.x", Some(Other)),
        (Driver::Turnip, "mad.f32 r1.x, c2.x, r3.x, r4.x", None),
        (Driver::Turnip, "add.f hr1.x, hr2.x, hr3.x", None),
        (Driver::Turnip, "cov.f16f32 r1.x, hr2.x", None),
    ] {
        assert_eq!(rounding_to_f16(driver, line), expected, "{line}");
    }
}
