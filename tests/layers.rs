//! Imports point down the table of modules in `docs/architecture.md`, which lists every module.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A module's path below the crate root, such as `["stream", "router"]`.
type Module = Vec<String>;

/// The table's modules, from the top.
struct Layers(Vec<Module>);

impl Layers {
    fn from_the_docs() -> Self {
        let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
        let section = page.split("\n## ").find(|it| it.starts_with("Modules")).unwrap();
        let first_cells =
            section.lines().filter_map(|row| row.strip_prefix('|')?.split('|').next());
        let names = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
        Self(names.map(segments).collect())
    }

    fn rank(&self, path: &[String]) -> Option<usize> {
        self.0.iter().position(|layer| path.starts_with(layer))
    }

    /// What the code of `module` takes from a higher layer, or from the crate root's re-exports.
    fn upward_imports(&self, module: &[String], code: &str) -> Vec<String> {
        let own = self.rank(module);
        let points_up = |path: &Module| self.rank(path).is_none_or(|rank| Some(rank) < own);
        imports(module, code).into_iter().filter(points_up).map(|path| path.join("::")).collect()
    }
}

fn segments(path: &str) -> Module {
    path.split("::").map(str::to_owned).collect()
}

/// Every path that starts with `crate::` or `super::`, made absolute. Unit tests are left out.
fn imports(module: &[String], file: &str) -> Vec<Module> {
    let code = file.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = String::from_iter(code.lines().filter(|line| !line.trim_start().starts_with("//")));
    let starts = ["crate::", "super::"].into_iter().flat_map(|start| code.match_indices(start));
    let starts = starts.filter(|(at, _)| !code[..*at].ends_with("::"));
    let mut paths = Vec::new();
    for (at, _) in starts {
        read_tree(&code[at..], module.to_vec(), &mut paths);
    }
    paths.retain(|path| path[0] != "testing");
    paths
}

/// Reads a path, or a tree of them as in `a::{b, c::d}`. Returns the text after it.
fn read_tree<'a>(text: &'a str, mut path: Module, paths: &mut Vec<Module>) -> &'a str {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        while !rest.trim_start().starts_with('}') {
            rest = read_tree(rest, path.clone(), paths);
            rest = rest[rest.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return &rest.trim_start()[1..];
    }
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    match &text[..end] {
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        name => path.push(name.to_owned()),
    }
    match text[end..].strip_prefix("::") {
        Some(rest) => read_tree(rest, path, paths),
        None => {
            paths.push(path);
            &text[end..]
        }
    }
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

#[test]
fn every_module_is_in_the_table_and_imports_only_from_below() {
    let (layers, source) = (Layers::from_the_docs(), Path::new(ROOT).join("src"));
    let mut faults = Vec::new();
    for file in rust_files(&source) {
        let name = file.strip_prefix(&source).unwrap().to_str().unwrap();
        let module =
            segments(&name.trim_end_matches(".rs").trim_end_matches("/mod").replace('/', "::"));
        let is_above_layers =
            layers.0.iter().any(|it| it.len() > module.len() && it.starts_with(&module));
        if !name.contains('/') {
            faults.extend(
                (name != "lib.rs" && name != "main.rs").then(|| format!("{name} is loose")),
            );
        } else if layers.rank(&module).is_some() {
            let upward = layers.upward_imports(&module, &fs::read_to_string(&file).unwrap());
            faults.extend(upward.iter().map(|path| format!("{name} imports {path}")));
        } else if !is_above_layers {
            faults.push(format!("{name} is in no row of the table"));
        }
    }
    let exists = |layer: &&Module| {
        let path = source.join(layer.join("/"));
        path.exists() || path.with_extension("rs").exists()
    };
    let stale = layers.0.iter().filter(|layer| !exists(layer));
    faults.extend(stale.map(|layer| format!("the table lists {layer:?}, which is gone")));
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let layers = Layers(["high", "middle::upper", "middle::lower", "low"].map(segments).to_vec());
    for (code, expected) in [
        ("use crate::low::{A, b::C}; use super::Sibling;", vec![]),
        ("use crate::high::A;", vec!["high::A"]),
        ("use crate::{\n    low::{A as B},\n    high::C,\n};", vec!["high::C"]),
        ("fn f() { crate::high::g(); }", vec!["high::g"]),
        ("use super::super::upper::A;", vec!["middle::upper::A"]),
        ("use crate::Member;", vec!["Member"]),
        ("/// See [`crate::high::A`].", vec![]),
    ] {
        assert_eq!(
            layers.upward_imports(&segments("middle::lower::file"), code),
            expected,
            "{code}"
        );
    }
}
