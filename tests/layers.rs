//! The imports in `src` against the diagram in docs/architecture.md.

use std::collections::HashMap;

use walkdir::WalkDir;

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// Each module's row, counted from the top.
fn rows() -> HashMap<&'static str, usize> {
    let diagram = include_str!("../docs/architecture.md").split("```").nth(1).unwrap();
    let entries = diagram.lines().enumerate().flat_map(|(row, line)| {
        let names = line.split_whitespace();
        names.filter_map(move |it| Some((it.strip_suffix('/').or(it.strip_suffix(".rs"))?, row)))
    });
    entries.collect()
}

/// The module that an export at the crate's root comes from.
fn home(name: &str) -> &str {
    let exports = include_str!("../src/lib.rs").split("pub use ").skip(1);
    let mut exports = exports.filter_map(|it| it.split_once(';')?.0.split_once("::"));
    exports.find(|(_, names)| words(names).any(|it| it == name)).map_or(name, |it| it.0)
}

#[test]
fn imports_point_down() {
    let rows = rows();
    for entry in WalkDir::new("src") {
        let path = entry.unwrap().into_path();
        let module = path.to_str().and_then(|it| words(it).nth(1)).unwrap_or_default();
        if path.extension().is_none_or(|it| it != "rs") || ["lib", "bin"].contains(&module) {
            continue;
        }
        let row = rows.get(module).unwrap_or_else(|| panic!("the diagram lacks {module}"));
        let text = std::fs::read_to_string(&path).unwrap();
        let code = String::from_iter(text.lines().filter_map(|line| line.split("//").next()));
        for import in code.split("crate::").skip(1) {
            let list = import.strip_prefix('{').and_then(|it| it.split(';').next());
            let names = list.map_or(words(import).take(1), |list| words(list).take(usize::MAX));
            let modules = names.map(|name| if rows.contains_key(name) { name } else { home(name) });
            for used in modules.filter(|&it| it != module) {
                assert!(rows.get(used).is_none_or(|below| below > row), "{path:?} imports {used}");
            }
        }
    }
}
