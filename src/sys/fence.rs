//! The deadline that a member checks before each side effect.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::clock::{millis, uptime};

/// Holds until a deadline on the [`uptime`] clock. Once it has lapsed it never holds again.
#[derive(Clone, Debug)]
pub struct Fence(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    deadline_ms: AtomicU64,
    lapsed: CancellationToken,
}

impl Fence {
    pub fn until(deadline: Duration) -> Self {
        Self(Arc::new(Shared {
            deadline_ms: millis(deadline).into(),
            lapsed: CancellationToken::new(),
        }))
    }

    /// For work that rests on no lease.
    pub fn unlimited() -> Self {
        Self::until(Duration::MAX)
    }

    /// Reads the clock itself, so it is right even straight after the process was frozen.
    pub fn holds(&self) -> bool {
        let holds = millis(uptime()) < self.0.deadline_ms.load(SeqCst);
        if !holds {
            self.lapse();
        }
        holds
    }

    pub fn deadline_ms(&self) -> u64 {
        self.0.deadline_ms.load(SeqCst)
    }

    pub fn extend(&self, deadline: Duration) {
        let if_holding = |old| (millis(uptime()) < old).then_some(millis(deadline));
        let _ = self.0.deadline_ms.fetch_update(SeqCst, SeqCst, if_holding);
    }

    pub fn lapse(&self) {
        self.0.deadline_ms.store(0, SeqCst);
        self.0.lapsed.cancel();
    }

    pub async fn lapsed(&self) {
        while self.holds() {
            let left = self.0.deadline_ms.load(SeqCst).saturating_sub(millis(uptime()));
            let _ =
                tokio::time::timeout(Duration::from_millis(left), self.0.lapsed.cancelled()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_renewal_does_not_revive_a_fence() {
        let fence = Fence::until(uptime());
        fence.extend(Duration::MAX);
        assert!(!fence.holds());
    }
}
