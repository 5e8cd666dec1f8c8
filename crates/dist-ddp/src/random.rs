//! Random numbers that are the same on every machine and in every release, because checkpoints depend on them.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// A seed of its own for each rank and step, for dropout or augmentation that a resumed run repeats.
pub fn seed_for(seed: u64, rank: usize, step: u64) -> u64 {
    derive(derive(seed, rank as u64), step)
}

/// A seed that has no visible relation to `seed`, or to the one for another `label`.
pub(crate) fn derive(seed: u64, label: u64) -> u64 {
    Random(Random(seed).bits() ^ label).bits()
}

/// A number that no other call gives, in this process or any other.
pub(crate) fn unpredictable() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    /// Goes on as if `count` numbers had been drawn.
    #[cfg(feature = "candle")]
    pub(crate) fn skip(&mut self, count: u64) {
        self.0 = self.0.wrapping_add(count.wrapping_mul(GOLDEN_GAMMA));
    }

    /// From 0 up to, but without, 1.
    pub(crate) fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// With mean 0 and variance 1, by the Box-Muller transform.
    pub(crate) fn normal(&mut self) -> f64 {
        (-2.0 * (1.0 - self.uniform()).ln()).sqrt() * (std::f64::consts::TAU * self.uniform()).cos()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_ranks_or_steps_share_a_seed() {
        let seeds: HashSet<_> = (0..8000).map(|i| seed_for(i % 20, (i / 20 % 20) as usize, i / 400)).collect();
        assert_eq!(seeds.len(), 8000);
    }

    #[test]
    fn normal_numbers_have_mean_zero_and_variance_one() {
        let mut random = Random(1);
        let values: Vec<_> = (0..40_000).map(|_| random.normal()).collect();
        let mean = |f: fn(&f64) -> f64| values.iter().map(f).sum::<f64>() / values.len() as f64;
        assert!(mean(|x| *x).abs() < 0.02 && (mean(|x| x * x) - 1.0).abs() < 0.03);
    }
}
