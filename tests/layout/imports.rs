//! Which of a crate's files use which. `syn` parses them, and each path that they spell is followed
//! through `use` declarations to the file that defines it.
//!
//! Test modules are left out. A method call names no path, so only its receiver's type counts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, ItemMod, ItemUse, Lit, UseTree, Visibility};

/// The names from the crate's root down to a module.
pub type ModulePath = Vec<String>;
/// A path as it is written.
type Segments = Vec<String>;

/// The names that are being looked up. Globs may import each other, and must not be asked again.
type Searches<'a> = &'a [(&'a ModulePath, &'a String)];

pub struct Crate {
    scopes: BTreeMap<ModulePath, Scope>,
}

/// One module, in a file of its own or inline.
#[derive(Default)]
struct Scope {
    /// The module whose file holds it.
    file: ModulePath,
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    used: BTreeSet<Segments>,
    reexported: BTreeSet<Segments>,
}

/// What a name stands for: a module, or an item in one.
enum Target {
    Module(ModulePath),
    ItemIn(ModulePath),
}

impl Crate {
    pub fn read(root: &Path) -> Crate {
        let mut source = Crate { scopes: BTreeMap::new() };
        source.add_file(Vec::new(), root, root.parent().unwrap());
        source
    }

    /// The modules that have a file of their own.
    pub fn modules(&self) -> impl Iterator<Item = &ModulePath> {
        self.scopes.iter().filter(|(path, scope)| **path == scope.file).map(|(path, _)| path)
    }

    /// The other files that a file's code and private imports name.
    pub fn uses(&self, file: &ModulePath) -> BTreeSet<ModulePath> {
        self.targets(file, |scope| &scope.used)
    }

    /// The other files that a file's `pub use` declarations name.
    pub fn reexports(&self, file: &ModulePath) -> BTreeSet<ModulePath> {
        self.targets(file, |scope| &scope.reexported)
    }

    pub fn names_crate(&self, file: &ModulePath, name: &str) -> bool {
        let scopes = self.scopes.values().filter(|scope| scope.file == *file);
        let mut paths = scopes.flat_map(|scope| scope.used.iter().chain(&scope.reexported));
        paths.any(|path| path.len() > 1 && path[0] == name)
    }

    fn targets(
        &self,
        file: &ModulePath,
        paths: fn(&Scope) -> &BTreeSet<Segments>,
    ) -> BTreeSet<ModulePath> {
        let mut files = BTreeSet::new();
        for (module, scope) in self.scopes.iter().filter(|(_, scope)| scope.file == *file) {
            for target in paths(scope).iter().filter_map(|path| self.resolve(module, path, &[])) {
                match target {
                    // Naming an enclosing module uses nothing of it yet.
                    Target::Module(found) if module.starts_with(&found) => {}
                    Target::Module(found) | Target::ItemIn(found) => {
                        files.insert(self.scopes[&found].file.clone());
                    }
                }
            }
        }
        files.remove(file);
        files
    }

    /// `None` for what is not of this crate, such as another crate's item or a variable.
    fn resolve(&self, from: &ModulePath, path: &[String], open: Searches) -> Option<Target> {
        let mut module = from.clone();
        for name in path {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ => match self.look_up(&module, name, open)? {
                    Target::Module(next) => module = next,
                    item => return Some(item),
                },
            }
        }
        Some(Target::Module(module))
    }

    fn look_up(&self, module: &ModulePath, name: &String, open: Searches) -> Option<Target> {
        let scope = &self.scopes[module];
        let child = [module.as_slice(), std::slice::from_ref(name)].concat();
        if self.scopes.contains_key(&child) {
            return Some(Target::Module(child));
        } else if scope.defined.contains(name) {
            return Some(Target::ItemIn(module.clone()));
        } else if open.contains(&(module, name)) {
            return None;
        }
        let open = &[open, &[(module, name)]].concat();
        if let Some(path) = scope.imported.get(name) {
            return self.resolve(module, path, open);
        }
        scope.globs.iter().find_map(|glob| match self.resolve(module, glob, open)? {
            Target::Module(source) => self.look_up(&source, name, open),
            Target::ItemIn(_) => None,
        })
    }

    /// `folder` holds the files of the module's children.
    fn add_file(&mut self, module: ModulePath, path: &Path, folder: &Path) {
        let text =
            std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        self.add_scope(module.clone(), module, &parsed.items, folder);
    }

    fn add_scope(&mut self, module: ModulePath, file: ModulePath, items: &[Item], folder: &Path) {
        let mut scope = Scope { file, ..Scope::default() };
        for item in items {
            let Item::Mod(child) = item else {
                scope.defined.extend(defined_name(item));
                scope.visit_item(item);
                continue;
            };
            if is_for_tests(&child.attrs) {
                continue;
            }
            let path = [module.clone(), vec![child.ident.to_string()]].concat();
            let below = folder.join(child.ident.to_string());
            match &child.content {
                Some((_, items)) => self.add_scope(path, scope.file.clone(), items, &below),
                None => self.add_file(path, &file_of(child, folder), &below),
            }
        }
        self.scopes.insert(module, scope);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

fn file_of(module: &ItemMod, folder: &Path) -> PathBuf {
    for attribute in module.attrs.iter().filter(|attribute| attribute.path().is_ident("path")) {
        let value = &attribute.meta.require_name_value().unwrap().value;
        if let Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) = value {
            return folder.join(path.value());
        }
    }
    let plain = folder.join(format!("{}.rs", module.ident));
    if plain.exists() { plain } else { folder.join(format!("{}/mod.rs", module.ident)) }
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

impl Scope {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_public: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_public);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.add_use(path.clone(), it, is_public));
            }
            UseTree::Glob(_) => ("self".into(), None),
            UseTree::Name(leaf) if leaf.ident == "self" => ("self".into(), path.last().cloned()),
            UseTree::Name(leaf) => (leaf.ident.to_string(), Some(leaf.ident.to_string())),
            UseTree::Rename(leaf) => (leaf.ident.to_string(), Some(leaf.rename.to_string())),
        };
        path.push(last);
        match name {
            Some(name) => _ = self.imported.insert(name, path.clone()),
            None => self.globs.push(path.clone()),
        }
        if is_public { &mut self.reexported } else { &mut self.used }.insert(path);
    }

    /// A macro's arguments have no grammar, so any names joined by `::` count as a path.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut colons = 0;
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => colons += 1,
                TokenTree::Ident(name) => {
                    if std::mem::take(&mut colons) != 2 {
                        path.clear();
                    }
                    path.push(name.to_string());
                    if path.len() > 1 {
                        self.used.insert(path.clone());
                    }
                }
                other => {
                    (path, colons) = (Segments::new(), 0);
                    if let TokenTree::Group(group) = other {
                        self.add_tokens(group.stream());
                    }
                }
            }
        }
    }
}

impl Visit<'_> for Scope {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(Segments::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.used.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_tokens(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    /// `pub(in path)` uses nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
