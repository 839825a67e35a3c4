//! What a profile adds to an agent's JSON files inside the sandbox, before the agent starts.

use std::path::PathBuf;

use serde_json::Value;

use crate::error::Result;
use crate::sandbox::Sandbox;

const MAX_FILE: u64 = 64 << 20;

/// Entries for one JSON file. The host's file is not changed.
#[derive(Clone, Debug)]
pub struct Preset {
    pub(super) path: PathBuf,
    pub(super) entries: Value,
}

impl Preset {
    /// Adds them to the file that the commands of `sandbox` see, unless that is no JSON.
    pub async fn apply(&self, sandbox: &Sandbox) -> Result<()> {
        let text = match sandbox.read_file(&self.path, MAX_FILE).await {
            Err(crate::Error::File { source, .. })
                if source.kind() == std::io::ErrorKind::NotFound =>
            {
                b"{}".to_vec()
            }
            text => text?,
        };
        let Ok(mut document) = serde_json::from_slice::<Value>(&text) else { return Ok(()) };
        if !merge(&mut document, &self.entries) {
            return Ok(());
        }
        sandbox.write_file(&self.path, format!("{document:#}\n").as_bytes(), Some(0o600)).await
    }
}

/// Objects and arrays gain what they lack, and other values are replaced. Returns whether any did.
fn merge(into: &mut Value, from: &Value) -> bool {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            from.iter().fold(false, |is_changed, (name, it)| {
                merge(into.entry(name).or_insert(Value::Null), it) || is_changed
            })
        }
        (Value::Array(into), Value::Array(from)) => {
            let missing: Vec<Value> =
                from.iter().filter(|it| !into.contains(it)).cloned().collect();
            into.extend_from_slice(&missing);
            !missing.is_empty()
        }
        (into, from) => std::mem::replace(into, from.clone()) != *from,
    }
}
