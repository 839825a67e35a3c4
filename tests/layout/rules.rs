//! The rules. Each returns a line for every place that breaks it.

use std::collections::BTreeSet;

use crate::imports::{Crate, ModulePath};

pub fn against_layers(source: &Crate, layers: &[&[&str]]) -> Vec<String> {
    let depth = |name: &String| layers.iter().position(|layer| layer.contains(&name.as_str()));
    let mut problems = BTreeSet::new();
    for module in source.modules() {
        let Some(own) = module.first() else { continue };
        if depth(own).is_none() {
            problems.insert(format!("{own} has no layer"));
            continue;
        }
        for used in source.uses(module).iter().chain(&source.reexports(module)) {
            if used.first().is_some_and(|other| other != own && depth(other) <= depth(own)) {
                let (module, used) = (name(module), name(used));
                problems.insert(format!("{module} imports {used}, which is not in a lower layer"));
            }
        }
    }
    problems.into_iter().collect()
}

/// Cycles between files. A `mod.rs` that only re-exports is part of none.
pub fn cycles(source: &Crate) -> Vec<String> {
    let mut search = CycleSearch::default();
    source.modules().for_each(|module| search.visit(source, module));
    search.found
}

#[derive(Default)]
struct CycleSearch {
    path: Vec<ModulePath>,
    visited: BTreeSet<ModulePath>,
    found: Vec<String>,
}

impl CycleSearch {
    fn visit(&mut self, source: &Crate, module: &ModulePath) {
        if let Some(start) = self.path.iter().position(|earlier| earlier == module) {
            let names: Vec<_> = self.path[start..].iter().chain([module]).map(name).collect();
            self.found.push(format!("cycle: {}", names.join(" -> ")));
        } else if self.visited.insert(module.clone()) {
            self.path.push(module.clone());
            source.uses(module).iter().for_each(|used| self.visit(source, used));
            self.path.pop();
        }
    }
}

/// Where the top-level module `top` names one of `crates`.
pub fn uses_of(source: &Crate, top: &str, crates: &[&str]) -> Vec<String> {
    let mut problems = Vec::new();
    for module in source.modules().filter(|module| module.first().is_some_and(|own| own == top)) {
        let used = crates.iter().filter(|other| source.names_crate(module, other));
        problems.extend(used.map(|other| format!("{} uses {other}", name(module))));
    }
    problems
}

fn name(module: &ModulePath) -> String {
    if module.is_empty() { "the crate's root".into() } else { module.join("::") }
}
