//! The examples `fft3d` and `heat`.

use std::f64::consts::TAU;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use npyz::NpyFile;
use unisono::{Complex, f16};

use crate::{UNISONO, command, each_rank_says};

#[test]
fn heat_matches_the_exact_solution() {
    each_rank_says("heat", |_, _| vec!["largest error 0.000000000000".into()]);
}

/// A file as NumPy writes it.
pub fn npy(dtype: &str, is_fortran: bool, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let shape = String::from_iter(shape.iter().map(|len| format!("{len}, ")));
    let header = format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': ({shape}), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:<117}\n").as_bytes(), data].concat()
}

fn fft3d(ranks: usize, input: &Path, output: &Path) -> assert_cmd::Command {
    let mut command = command(common::programs::binary(UNISONO));
    command.args(["run", "-n", &ranks.to_string(), "--"]);
    command.arg(common::example!("fft3d")).args([input, output]);
    command
}

/// The transform by its definition. `lens` has the fastest axis first.
fn transform(values: &[Complex<f64>], lens: [usize; 3]) -> Vec<Complex<f64>> {
    let point = |at: usize| [at % lens[0], at / lens[0] % lens[1], at / lens[0] / lens[1]];
    let term = |to: usize, from: usize| {
        let turns =
            (0..3).map(|axis| (point(to)[axis] * point(from)[axis]) as f64 / lens[axis] as f64);
        values[from] * Complex::cis(-TAU * turns.sum::<f64>())
    };
    (0..values.len()).map(|to| (0..values.len()).map(|from| term(to, from)).sum()).collect()
}

fn check_transforms(arguments: &[&str]) {
    type Encoding = fn(u8) -> Vec<u8>;
    let cases: [(&str, Encoding, bool, [usize; 3], usize); 8] = [
        ("<c16", |it| f64::from(it).to_le_bytes().into(), false, [6, 5, 7], 4),
        (">c8", |it| f32::from(it).to_be_bytes().into(), true, [3, 4, 5], 3),
        (">f8", |it| f64::from(it).to_be_bytes().into(), false, [2, 2, 13], 6),
        ("<f4", |it| f32::from(it).to_le_bytes().into(), true, [9, 1, 1], 2),
        ("<f2", |it| f16::from(it).to_le_bytes().into(), false, [1, 1, 1], 3),
        (">i2", |it| i16::from(it).to_be_bytes().into(), false, [1, 8, 3], 5),
        ("<i8", |it| i64::from(it).to_le_bytes().into(), true, [4, 3, 2], 1),
        ("|u1", |it| vec![it], false, [5, 3, 1], 2),
    ];
    let (folder, random) = (tempfile::tempdir().unwrap(), &mut fastrand::Rng::with_seed(1));
    // The result replaces the input.
    let path = folder.path().join("array.npy");
    for (dtype, encode, is_fortran, shape, ranks) in cases {
        let parts = if dtype.contains('c') { 2 } else { 1 };
        let scalars =
            Vec::from_iter((0..parts * shape.iter().product::<usize>()).map(|_| random.u8(..)));
        let data = Vec::from_iter(scalars.iter().flat_map(|&scalar| encode(scalar)));
        fs::write(&path, npy(dtype, is_fortran, &shape, &data)).unwrap();
        fft3d(ranks, &path, &path).args(arguments).assert().success();

        let file = NpyFile::new(fs::File::open(&path).unwrap()).unwrap();
        assert_eq!(file.shape(), shape.map(|len| len as u64));
        assert_eq!(file.order() == npyz::Order::Fortran, is_fortran);
        let widen = |it: Complex<f32>| Complex::new(it.re.into(), it.im.into());
        let (actual, tolerance) = match matches!(&dtype[1..], "f2" | "f4" | "c8") {
            true => (file.into_vec().unwrap().into_iter().map(widen).collect(), 1e-3),
            false => (file.into_vec::<Complex<f64>>().unwrap(), 1e-9),
        };
        let value = |it: &[u8]| Complex::new(it[0].into(), it.get(1).map_or(0.0, |&it| it.into()));
        let lens = if is_fortran { shape } else { [shape[2], shape[1], shape[0]] };
        let expected = transform(&Vec::from_iter(scalars.chunks(parts).map(value)), lens);
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).norm() < tolerance), "{dtype}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn fft3d_transforms_every_kind_of_file() {
    check_transforms(&[]);
}

#[test]
fn fft3d_reads_headers_as_other_writers_spell_them() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in.npy", "out.npy"].map(|name| folder.path().join(name));
    let data = Vec::from_iter((0..24).flat_map(|value| f64::from(value).to_le_bytes()));
    let result_of = |contents: Vec<u8>| {
        fs::write(&input, contents).unwrap();
        fft3d(2, &input, &output).assert().success();
        fs::read(&output).unwrap()
    };
    let expected = result_of(npy("<f8", false, &[2, 3, 4], &data));
    for (version, header) in [
        (1, "{'descr': '<f8', 'fortran_order': False, 'shape': (2L, 3L, 4L), }    \n"),
        (2, "{u'descr': u'<f8', u'fortran_order': False, u'shape': (2L,3L,4L)}\n"),
        (3, r#"{"shape":(2,3,4),"fortran_order":False,"descr":"<f8"}"#),
        (1, " { 'descr' : '=f8',\n\t'fortran_order' : False,\r\n 'shape' : ( 2, 3, 4, ) }\n  "),
        (1, "{'descr': 'f8', 'fortran_order': False, 'shape': [2, 3, 4]}\0\0\0\n"),
        (1, "{'descr': '|f8', 'fortran_order': False, 'shape': (2, 3, 4)}\n"),
        (1, "{'descr': '<d', 'fortran_order': False, 'shape': (2, 3, 4)}\n"),
        (1, "{'descr': 'float64', 'fortran_order': False, 'shape': (2, 3, 4)}\n"),
    ] {
        let len = &(header.len() as u32).to_le_bytes()[..if version == 1 { 2 } else { 4 }];
        let contents = [b"\x93NUMPY", &[version, 0][..], len, header.as_bytes(), &data].concat();
        assert!(result_of(contents) == expected, "{header}");
    }
}

#[test]
fn fft3d_keeps_a_files_permissions() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, npy("|u1", false, &[2, 2, 2], &[1; 8])).unwrap();
    // Any umask but 0 takes something from these.
    fs::set_permissions(&file, fs::Permissions::from_mode(0o777)).unwrap();
    fft3d(2, file.path(), file.path()).assert().success();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o777);
}

#[test]
fn fft3d_removes_what_a_killed_job_has_left_and_not_a_running_jobs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("array.npy");
    fs::write(&path, npy("|u1", false, &[2, 2, 2], &[1; 8])).unwrap();
    let running = example_support::unfinished::beside(&path).unwrap();
    let left = folder.path().join(".array.npy.unfinished-killed");
    fs::write(&left, "half").unwrap();
    fft3d(2, &path, &path).assert().success();
    assert!(running.path().exists() && !left.exists());
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn fft3d_transforms_on_a_gpu() {
    check_transforms(&["--gpu"]);
}

#[test]
fn fft3d_refuses_a_bad_file_once_and_leaves_the_output_alone() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in.npy", "out.npy"].map(|name| folder.path().join(name));
    let refuses = |input: &Path, output: &Path, words: &str| {
        let ended = fft3d(3, input, output).assert().code(1).get_output().clone();
        let complaint = String::from_utf8(ended.stderr).unwrap();
        assert_eq!(complaint.matches(words).count(), 1, "{complaint}");
    };
    fs::write(&output, "precious").unwrap();
    refuses(&input, &output, "No such file");
    refuses(folder.path(), &output, "not a file");
    let cases = [
        (Vec::new(), "not a .npy file"),
        (b"PK\x03\x04 an archive".into(), "not a .npy file"),
        (npy("<f8", false, &[2, 2, 2], &[0; 64])[..50].into(), "not a .npy file"),
        (npy("<f8", false, &[2, 2, 2], &[0; 63]), "cut short"),
        (npy("<f8", false, &[1 << 40; 3], &[0; 64]), "cut short"),
        (npy("<f8", false, &[2, 4], &[0; 64]), "three axes"),
        (npy("<f8", false, &[2, 0, 2], &[]), "nothing to transform"),
        (npy("<U2", false, &[2, 2, 2], &[0; 64]), "its elements are '<U2'"),
        (npy("|O", false, &[2, 2, 2], &[0; 64]), "its elements are '|O'"),
        // Only the last rank finds this, after the temporary output file has been made.
        (npy("|b1", false, &[3, 3, 1], &[0, 1, 0, 1, 0, 1, 0, 1, 7]), "on rank 2: cannot read"),
    ];
    for (contents, words) in cases {
        fs::write(&input, contents).unwrap();
        refuses(&input, &output, words);
    }
    refuses(&input, folder.path(), "not a file");
    refuses(&input, &folder.path().join("absent/out.npy"), "no folder");
    assert_eq!(fs::read(&output).unwrap(), b"precious");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}
