//! The rules that keep the source readable: who may import whom.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use common::catalogue::LESSONS;
use itertools::Itertools;
use syn::{Item, UseTree, Visibility};
use tools::problems::FAMILIES;

use crate::support::root;

/// A module or an item, from its crate's root.
type Name = Vec<String>;

struct Module {
    file: PathBuf,
    imports: Vec<Name>,
    reexports: Vec<Name>,
}

fn leaves(tree: &UseTree, prefix: &[String]) -> Vec<Name> {
    let with = |word: &syn::Ident| [prefix, &[word.to_string()]].concat();
    match tree {
        UseTree::Path(path) => leaves(&path.tree, &with(&path.ident)),
        UseTree::Group(group) => group.items.iter().flat_map(|tree| leaves(tree, prefix)).collect(),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(rename) => vec![with(&rename.ident)],
        UseTree::Glob(_) => vec![prefix.to_vec()],
    }
}

/// Reads a module's file, and those of the modules in it.
fn read(file: &Path, folder: &Path, name: Name, modules: &mut BTreeMap<Name, Module>) {
    let items = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items;
    let mut module = Module { file: file.into(), imports: Vec::new(), reexports: Vec::new() };
    let mut children = Vec::new();
    for item in &items {
        if let Item::Mod(syn::ItemMod { ident, content: None, .. }) = item {
            let (inner, word) = (folder.join(ident.to_string()), ident.to_string());
            let files = [inner.with_extension("rs"), inner.join("mod.rs")];
            let file = files.iter().find(|file| file.exists()).unwrap();
            read(file, &inner, [&name[..], std::slice::from_ref(&word)].concat(), modules);
            children.push(word);
        }
    }
    for item in &items {
        let Item::Use(import) = item else { continue };
        for path in leaves(&import.tree, &[]) {
            let ups = path.iter().take_while(|word| *word == "super").count();
            let full = match path[0].as_str() {
                "crate" => path[1..].to_vec(),
                "self" => [&name, &path[1..]].concat(),
                _ if ups > 0 || children.contains(&path[0]) => {
                    [&name[..name.len() - ups], &path[ups..]].concat()
                }
                _ => [vec!["::".to_owned()], path].concat(),
            };
            match import.vis {
                Visibility::Inherited => module.imports.push(full),
                _ => module.reexports.push(full),
            }
        }
    }
    modules.insert(name, module);
}

fn modules_of(root_file: &Path) -> BTreeMap<Name, Module> {
    let mut modules = BTreeMap::new();
    read(root_file, root_file.parent().unwrap(), Name::new(), &mut modules);
    modules
}

/// The file that defines an item of this crate, through any re-exports.
fn definer<'a>(item: &Name, modules: &'a BTreeMap<Name, Module>) -> Option<&'a Path> {
    let depth = (0..=item.len()).rev().find(|&depth| modules.contains_key(&item[..depth]))?;
    let module = &modules[&item[..depth]];
    match module.reexports.iter().find(|name| name.last() == item.get(depth) && *name != item) {
        Some(original) => definer(original, modules),
        None => item.first().is_none_or(|first| first != "::").then_some(&module.file),
    }
}

fn crate_roots() -> Vec<PathBuf> {
    let inside = |folder: &str| fs::read_dir(root().join(folder)).unwrap().flatten();
    let libraries = inside("utils").map(|entry| entry.path().join("src/lib.rs"));
    let tools = inside("samples/src/tools").map(|entry| entry.path().join("main.rs"));
    let all = libraries
        .chain(tools)
        .chain(["common/src/lib.rs", "samples/src/tools/lib.rs"].map(|file| root().join(file)));
    all.filter(|file| file.exists()).collect()
}

/// Each file, with one that it imports from.
fn imports() -> BTreeSet<(PathBuf, PathBuf)> {
    let mut edges = BTreeSet::new();
    for modules in crate_roots().iter().map(|file| modules_of(file)) {
        for module in modules.values() {
            let imported = module.imports.iter().filter_map(|item| definer(item, &modules));
            edges.extend(imported.map(|file| (module.file.clone(), file.to_owned())));
        }
    }
    assert!(edges.len() > 500, "only {} imports were found", edges.len());
    edges
}

/// The edges that lie on a cycle of any length, or between two cycles.
fn cycles<T: Ord + Clone>(mut edges: BTreeSet<(T, T)>) -> BTreeSet<(T, T)> {
    loop {
        let (sources, targets): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| targets.contains(from) && sources.contains(to));
        if edges.len() == before {
            return edges;
        }
    }
}

#[test]
fn a_cycle_through_three_is_found() {
    let ring = BTreeSet::from([(1, 2), (2, 3), (3, 1)]);
    assert_eq!(cycles(&ring | &[(0, 1), (3, 4)].into()), ring);
}

#[test]
fn no_two_files_import_each_other() {
    let edges = imports();
    let is_mutual = |(a, b): &&(PathBuf, PathBuf)| a < b && edges.contains(&(b.clone(), a.clone()));
    assert_eq!(edges.iter().filter(is_mutual).collect_vec(), Vec::<&(PathBuf, PathBuf)>::new());
}

#[test]
fn no_folders_import_each_other_in_a_cycle() {
    // An import counts between the two entries of the folder where its paths part.
    let siblings = |(from, to): (PathBuf, PathBuf)| {
        let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        let [from, to] = [from, to].map(|file| PathBuf::from_iter(file.iter().take(shared + 1)));
        (from.is_dir() && to.is_dir()).then_some((from, to))
    };
    let edges: BTreeSet<_> = imports().into_iter().filter_map(siblings).collect();
    assert!(edges.len() > 10, "only {} imports were found", edges.len());
    assert_eq!(cycles(edges), BTreeSet::new());
}

#[test]
fn the_harness_never_names_a_family() {
    for (name, module) in modules_of(&root().join("common/src/lib.rs")) {
        let is_family = |item: &&Name| {
            item.len() > 1
                && item[0] == "ops"
                && FAMILIES.iter().any(|family| family.name == item[1])
        };
        let may = name.first().is_some_and(|folder| ["ops", "lesson"].contains(&&**folder));
        assert!(may || !module.imports.iter().any(|item| is_family(&item)), "{:?}", module.file);
    }
}

#[test]
fn a_lesson_takes_only_the_lesson_api_and_families_from_common() {
    for lesson in LESSONS {
        let modules = modules_of(&root().join(format!("samples/src/bin/{}.rs", lesson.name)));
        for item in modules[&Name::new()].imports.iter().filter(|item| item[1] == "common") {
            let is_family = || FAMILIES.iter().any(|family| family.name == item[3]);
            let is_allowed = item[2] == "lesson" || (item[2] == "ops" && is_family());
            assert!(is_allowed, "{} imports {item:?}", lesson.name);
        }
    }
}
