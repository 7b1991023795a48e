//! Division by a number that the host knows, as a multiplication and a shift (Granlund and Montgomery's method).

use super::memory::Parameters;
use super::values::Int;

pub struct Divisor {
    pub value: Int,
    multiplier: Int,
    shift: Int,
}

impl Divisor {
    /// The three arguments that stand for `divisor`, which is from 1 to 2³¹.
    pub fn words(divisor: usize) -> [u32; 3] {
        let divisor = divisor as u64;
        let power = divisor.next_power_of_two();
        [divisor as u32, (((power - divisor) << 32) / divisor + 1) as u32, power.ilog2()]
    }

    pub(super) fn read(parameters: &mut Parameters) -> Self {
        let [value, multiplier, shift] = parameters.ints();
        Self { value, multiplier, shift }
    }

    /// The dividend must be under 2³¹.
    pub(super) fn quotient_and_rest(&self, dividend: Int) -> (Int, Int) {
        let quotient = (dividend.multiply_high(self.multiplier) + dividend) >> self.shift;
        (quotient, dividend - quotient * self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_words_divide_exactly_around_every_multiple_tried() {
        for divisor in (1..2000).chain([65_535, 65_537, 1 << 30, (1 << 30) + 1]) {
            let [_, multiplier, shift] = Divisor::words(divisor as usize);
            let last_multiple = i32::MAX as u32 / divisor * divisor;
            for dividend in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, i32::MAX as u32] {
                let high = ((u64::from(dividend) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + dividend) >> shift, dividend / divisor, "{dividend} / {divisor}");
            }
        }
    }
}
