//! The header of a .npy file, in the spellings that NumPy reads and npyz does not.
//!
//! The header is a Python dictionary. Python 2 wrote `2L` for a long integer and `u'descr'` for a
//! Unicode string, and writers in other languages name types in any way that `numpy.dtype` takes.

use std::io::Read;

use anyhow::{Result, ensure};
use npyz::NpyHeader;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy reads no longer header either.
const LONGEST: u32 = 10_000;

/// NumPy's other names for each type that has the same size on all platforms.
const ALIASES: [(&str, &[&str]); 14] = [
    ("b1", &["?", "bool"]),
    ("i1", &["b", "int8"]),
    ("i2", &["h", "int16"]),
    ("i4", &["i", "int32"]),
    ("i8", &["q", "int64"]),
    ("u1", &["B", "uint8"]),
    ("u2", &["H", "uint16"]),
    ("u4", &["I", "uint32"]),
    ("u8", &["Q", "uint64"]),
    ("f2", &["e", "float16", "half"]),
    ("f4", &["f", "float32", "single"]),
    ("f8", &["d", "float64", "double", "float"]),
    ("c8", &["F", "complex64"]),
    ("c16", &["D", "complex128", "complex"]),
];

/// Leaves `file` at the start of the data.
pub fn read(mut file: impl Read) -> Result<NpyHeader> {
    let (mut start, mut len) = ([0; 8], [0; 4]);
    file.read_exact(&mut start)?;
    ensure!(start.starts_with(MAGIC), "it starts with other bytes");
    let len_bytes = if start[MAGIC.len()] == 1 { 2 } else { 4 };
    file.read_exact(&mut len[..len_bytes])?;
    let len = u32::from_le_bytes(len);
    ensure!(len <= LONGEST, "its header has {len} bytes");
    let mut text = vec![0; len as usize];
    file.read_exact(&mut text)?;

    let text = normalised(&String::from_utf8_lossy(&text));
    let len = (text.len() as u32).to_le_bytes();
    Ok(NpyHeader::from_reader(&[&start, &len[..len_bytes], text.as_bytes()].concat()[..])?)
}

/// The dictionary as `numpy.save` spells it today.
fn normalised(text: &str) -> String {
    let mut result = String::new();
    // The parts are outside and inside of quotes in turn.
    for (index, part) in text.split(['\'', '"']).enumerate() {
        if index % 2 == 1 {
            result += &format!("'{}'", type_string(part).as_deref().unwrap_or(part));
            continue;
        }
        for character in part.strip_suffix('u').unwrap_or(part).chars() {
            let is_suffix = character == 'L' && result.ends_with(|it: char| it.is_ascii_digit());
            if !(is_suffix || character.is_whitespace() || character == '\0') {
                result.push(character);
            }
        }
    }
    result + "\n"
}

/// The byte order, kind and size of the type that `name` stands for, if it is a type of number.
fn type_string(name: &str) -> Option<String> {
    let bare = name.strip_prefix(['<', '>', '=', '|']).unwrap_or(name);
    let (code, _) =
        ALIASES.iter().find(|(code, others)| *code == bare || others.contains(&bare))?;
    let is_big = name.starts_with('>') || cfg!(target_endian = "big") && !name.starts_with('<');
    Some(format!("{}{code}", if is_big { '>' } else { '<' }))
}
