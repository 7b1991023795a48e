//! Lets plain loops use the widest vectors of the processor that they run on.

use rten_simd::{Isa, SimdOp};

/// Compiles `body` for each instruction set and runs the widest that this processor has, so that plain loops are
/// auto-vectorised for it. Only inlined code benefits, so mark the closure `#[inline(always)]`.
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    struct Body<F>(F);

    impl<R, F: FnOnce() -> R> SimdOp for Body<F> {
        type Output = R;

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) -> R {
            self.0()
        }
    }

    Body(body).dispatch()
}
