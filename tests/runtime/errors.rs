//! What a program can do with an `Error`: find its source, compare it, and serialize it.

use std::error::Error as _;
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use unisono::{Comm, Config, Error, TransportChoice};

fn errno(error: &Error) -> Option<Errno> {
    Errno::from_io_error(error.source()?.downcast_ref::<io::Error>()?)
}

fn trace_in_missing_folder() -> Error {
    let (folder, mut config) = (tempfile::tempdir().unwrap(), Config::default());
    config.trace = Some(folder.path().join("missing/trace.json"));
    Comm::local_with([config]).unwrap_err()
}

#[test]
fn a_refused_system_call_is_the_source_with_its_errno() {
    common::jobs([1]).variants([""]).run_each(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        let error = Comm::local(2).unwrap_err();
        assert!(matches!(error, Error::System { .. }), "{error}");
        assert_eq!(errno(&error), Some(Errno::MFILE), "{error}");
        assert_eq!(errno(&error.clone()), Some(Errno::MFILE));
    });
}

#[test]
fn a_file_that_a_setting_names_gives_its_error_as_the_source() {
    let missing_rules = unisono::Rules::from_file("/no/such/file.tuning").unwrap_err();
    for error in [trace_in_missing_folder(), missing_rules] {
        assert!(matches!(error, Error::Config { .. }), "{error}");
        let source = error.source().and_then(|it| it.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound), "{error}");
    }
}

#[test]
fn a_missing_library_gives_the_loaders_error_as_the_source() {
    common::jobs([1]).variants([""]).run_each(|| {
        let mut config = Config::default();
        config.transport = TransportChoice::Ucx;
        config.ucx_library = Some("/no/such/libucp.so.0".into());
        let error = Comm::local_with(vec![config; 2]).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert!(error.source().is_some_and(|it| it.is::<libloading::Error>()), "{error}");
    });
}

#[test]
fn the_source_plays_no_part_in_serializing_or_comparing() {
    fn has_the_released_traits<T: Clone + Eq + Send + Sync + UnwindSafe + RefUnwindSafe>(_: &T) {}
    let error = trace_in_missing_folder();
    has_the_released_traits(&error);
    let Error::Config { setting, problem, .. } = &error else { panic!("{error}") };
    let json = serde_json::to_value(&error).unwrap();
    assert_eq!(json, serde_json::json!({ "Config": { "setting": setting, "problem": problem } }));
    let copy: Error = serde_json::from_value(json).unwrap();
    assert!(copy == error && copy.source().is_none() && error.source().is_some());
}
