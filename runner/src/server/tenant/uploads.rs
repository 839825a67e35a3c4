//! Counts the scratch files of uploads against the tenant's storage.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Tenant;
use crate::server::problem::{Outcome, Problem};

/// What one upload has stored so far. Dropping it frees that.
pub(in crate::server) struct UploadSpace {
    tenant: Arc<Tenant>,
    bytes: u64,
}

impl UploadSpace {
    pub(in crate::server) fn new(tenant: &Arc<Tenant>) -> Self {
        Self { tenant: Arc::clone(tenant), bytes: 0 }
    }

    /// Like any other step, an upload may pass the quota, but not while others already have.
    pub(in crate::server) fn add(&mut self, bytes: u64) -> Outcome<()> {
        let others = self.tenant.uploading.fetch_add(bytes, Relaxed) - self.bytes;
        self.bytes += bytes;
        let stored = self.tenant.storage.load(Relaxed);
        if others > 0 && stored + others > self.tenant.config.quota.storage {
            return Err(Problem::quota("your other uploads take all your storage; let them end"));
        }
        Ok(())
    }
}

impl Drop for UploadSpace {
    fn drop(&mut self) {
        self.tenant.uploading.fetch_sub(self.bytes, Relaxed);
    }
}
