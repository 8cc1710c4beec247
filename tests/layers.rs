//! The structure of `src`, checked on its text: the layers of docs/architecture.md, circles of
//! imports, and which folders may name Linux, CUDA and I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use walkdir::WalkDir;

/// A path from the crate's root, such as `["os", "fork", "CloseOnFork"]`.
type Path = Vec<String>;

/// Each Rust file under `folder`, with its text less the comments.
fn files(folder: &str) -> impl Iterator<Item = (String, String)> {
    let paths = WalkDir::new(folder).into_iter().map(|it| it.unwrap().path().display().to_string());
    paths.filter(|path| path.ends_with(".rs")).map(|path| {
        let text = std::fs::read_to_string(&path).unwrap();
        (path, text.lines().flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect())
    })
}

/// A file's code, and that of its inline `mod tests`.
fn split_tests(code: &str) -> (&str, &str) {
    code.split_once("mod tests {").unwrap_or((code, ""))
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Reads a path or a `use` tree from the start of `text`, and adds each path in it to `found`.
fn read_tree<'a>(text: &'a str, mut path: Path, found: &mut Vec<Path>) -> &'a str {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        loop {
            rest = read_tree(rest, path.clone(), found).trim_start_matches(|it| !",}".contains(it));
            match rest.split_at(1) {
                ("}", rest) => return rest,
                (_, more) => rest = more,
            }
        }
    }
    let (word, rest) = text.split_at(text.find(|it| !is_in_word(it)).unwrap_or(text.len()));
    match word {
        "" => return rest,
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" => {}
        _ => path.push(word.into()),
    }
    if let Some(rest) = rest.strip_prefix("::") {
        return read_tree(rest, path, found);
    }
    found.push(path);
    rest
}

/// The paths that `code` names, as seen from `module`.
fn paths(mut code: &str, module: &[String]) -> Vec<Path> {
    let mut found = Vec::new();
    while let Some(at) = code.find("::") {
        let start = code[..at].trim_end_matches(is_in_word).len();
        code =
            read_tree(&code[if start < at { start } else { at + 2 }..], module.into(), &mut found);
    }
    found
}

/// The pairs of the library's modules of which the first imports from the second. A name that a
/// module only passes on with `use` counts as imported from the module that defines it.
fn imports() -> BTreeSet<(Path, Path)> {
    let mut modules = BTreeMap::new();
    for (file, code) in files("src").filter(|(file, _)| !file.starts_with("src/bin/")) {
        let names = file["src/".len()..file.len() - ".rs".len()].split('/');
        let module =
            Path::from_iter(names.filter(|it| !["mod", "lib"].contains(it)).map(Into::into));
        let (code, tests) = split_tests(&code);
        let mut named = paths(code, &module);
        named.extend(paths(tests, &[&module[..], &["tests".into()]].concat()));
        modules.insert(module, named);
    }
    let file_of = |path: &Path| (0..=path.len()).rfind(|&len| modules.contains_key(&path[..len]));
    let resolve = |path: &Path| {
        let mut path = path.clone();
        loop {
            let (module, rest) = path.split_at(file_of(&path).unwrap());
            let is_in_child =
                |it: &&Path| it.starts_with(module) && file_of(it) > Some(module.len());
            let mut passed_on = modules[module].iter().filter(is_in_child);
            match passed_on.find(|it| it.last() == rest.first() && **it != path) {
                Some(origin) => path = origin.clone(),
                None => return module.to_vec(),
            }
        }
    };
    let pairs = modules.iter().flat_map(|(from, named)| named.iter().map(move |it| (from, it)));
    pairs.map(|(from, path)| (from.clone(), resolve(path))).collect()
}

#[track_caller]
fn assert_none(violations: impl IntoIterator<Item = String>) {
    let violations = Vec::from_iter(violations);
    assert!(violations.is_empty(), "\n{}", violations.join("\n"));
}

#[test]
fn imports_point_down() {
    let diagram = include_str!("../docs/architecture.md").split("```").nth(1).unwrap();
    let rows = HashMap::<_, _>::from_iter(diagram.lines().enumerate().flat_map(|(row, line)| {
        let names = line.split_whitespace();
        names.filter_map(move |it| Some((it.strip_suffix('/').or(it.strip_suffix(".rs"))?, row)))
    }));
    let row = |name: &str| *rows.get(name).unwrap_or_else(|| panic!("the diagram lacks {name}"));
    assert_none(imports().into_iter().filter_map(|(from, to)| {
        let (upper, lower) = (from.first()?, to.first()?);
        (row(upper) >= row(lower) && upper != lower)
            .then(|| format!("{} imports {}", from.join("::"), to.join("::")))
    }));
}

/// The files and subfolders of a folder must have an order in which each imports only from later
/// ones. The folder's `mod.rs` is outside that order: it may use its children, and they may use what
/// it defines. A name that it merely re-exports belongs to the child that defines the name.
#[test]
fn no_files_of_a_folder_import_each_other_in_a_circle() {
    let mut edges = BTreeSet::from_iter(imports().into_iter().filter_map(|(from, to)| {
        let fork = from.iter().zip(&to).position(|(from, to)| from != to).filter(|&it| it > 0)?;
        Some((from[..=fork].join("::"), to[..=fork].join("::")))
    }));
    // An edge is on no circle if nothing leads to its start, or on from its end.
    while let Some(edge) = edges.iter().find(|(from, to)| {
        !edges.iter().any(|it| it.1 == *from) || !edges.iter().any(|it| it.0 == *to)
    }) {
        edges.remove(&edge.clone());
    }
    assert_none(edges.into_iter().map(|(from, to)| format!("{from} imports {to}")));
}

/// Fails if a file that `is_barred` has one of `words`. Tests may name anything.
#[track_caller]
fn assert_unnamed(words: &[&str], is_barred: impl Fn(&str) -> bool) {
    let barred = files("src").filter(|(file, _)| is_barred(file) && !file.contains("/tests"));
    assert_none(barred.filter_map(|(file, code)| {
        let word = words.iter().find(|&word| split_tests(&code).0.contains(word))?;
        Some(format!("{file} names {word}"))
    }));
}

#[test]
fn only_os_calls_linux() {
    assert_unnamed(&["rustix::", "libc::"], |file| !file.contains("/os/"));
}

#[test]
fn only_gpu_and_the_public_gpu_calls_name_cudarc() {
    let allowed = ["src/gpu/", "src/api/device.rs", "src/bin/"];
    assert_unnamed(&["cudarc"], |file| !allowed.iter().any(|it| file.starts_with(it)));
}

#[test]
fn the_fault_machine_and_the_selector_name_no_clock_socket_or_executor() {
    let clocks = ["Instant", "SystemTime", "sleep("];
    let sockets = ["net::", "Socket", "os::socket", "control::", "transport::"];
    let executors = ["tokio", "engine::", "Executor", "async ", "thread::"];
    let is_pure = |file: &str| file.starts_with("src/fault/") || file.starts_with("src/select/");
    assert_unnamed(&[&clocks[..], &sockets, &executors].concat(), is_pure);
}

#[test]
fn no_file_is_compiled_through_a_path_attribute() {
    let all = ["src", "tests", "benches", "examples"].into_iter().flat_map(files);
    assert_none(all.filter(|(_, code)| code.contains(concat!("#[", "path"))).map(|it| it.0));
}
