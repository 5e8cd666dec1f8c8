//! The floating-point environment. Math libraries turn on flush-to-zero or change the rounding for a whole thread, and
//! ranks that differ in that would get different bits.

/// While this lives, the thread computes as IEEE 754 does by default: to nearest, with subnormals, and without traps.
pub(crate) struct DefaultEnvironment {
    /// The control register as it was, if it had to be changed.
    saved: Option<control::Word>,
}

impl DefaultEnvironment {
    #[inline]
    pub(crate) fn enter() -> Self {
        let saved = Some(control::read()).filter(|word| word & control::MODES != control::DEFAULT);
        if let Some(word) = saved {
            control::write(word & !control::MODES | control::DEFAULT);
        }
        Self { saved }
    }
}

impl Drop for DefaultEnvironment {
    #[inline]
    fn drop(&mut self) {
        if let Some(word) = self.saved {
            control::write(word);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u32;
    /// Bit 6 is denormals-are-zero, 7 to 12 mask the exceptions, 13 and 14 are the rounding, and 15 is flush-to-zero.
    pub(super) const MODES: Word = 0xffc0;
    pub(super) const DEFAULT: Word = 0x1f80;

    #[inline]
    pub(super) fn read() -> Word {
        let mut word: Word = 0;
        // SAFETY: it writes the four bytes of `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    #[cold]
    pub(super) fn write(word: Word) {
        // SAFETY: the word has the modes that Rust assumes, or is the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u64;
    /// Every bit is a mode, such as flush-to-zero, the rounding or default NaNs, and is off by default.
    pub(super) const MODES: Word = !0;
    pub(super) const DEFAULT: Word = 0;

    #[inline]
    pub(super) fn read() -> Word {
        let word: Word;
        // SAFETY: it reads a register that every program may.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    #[cold]
    pub(super) fn write(word: Word) {
        // SAFETY: the word has the modes that Rust assumes, or is the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}

/// On other processors the environment is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) type Word = u32;
    pub(super) const MODES: Word = !0;
    pub(super) const DEFAULT: Word = 0;

    pub(super) fn read() -> Word {
        DEFAULT
    }

    pub(super) fn write(_: Word) {}
}
