//! Exchanging peer infos through an allgather that the user provides, in place of the rendezvous.

use super::info::PeerInfo;
use crate::error::{Error, Result, WireError, WireResult};

/// This rank's bytes. A rank that has failed sends its error, so that all ranks return that error.
pub(crate) fn encode_info(info: Result<PeerInfo>) -> Vec<u8> {
    postcard::to_stdvec(&info.map_err(WireError::from)).expect("a peer info can be encoded")
}

/// Reads and checks what the user's allgather has returned to `rank`.
pub(crate) fn decode_infos(
    gathered: Result<Vec<Vec<u8>>, String>,
    rank: usize,
    size: usize,
) -> Result<Vec<PeerInfo>> {
    let failed =
        |cause: String| Error::system(format_args!("the allgather given to rank {rank}"), cause);
    let decode = |bytes: &Vec<u8>| {
        let info = postcard::from_bytes::<WireResult<PeerInfo>>(bytes);
        Ok(info.map_err(|_| failed("it changed the bytes".into()))??)
    };
    let infos = gathered.map_err(failed)?.iter().map(decode).collect::<Result<Vec<_>>>()?;
    let places: Vec<_> = infos.iter().map(|info| (info.rank, info.size)).collect();
    if !places.iter().copied().eq((0..size).map(|rank| (rank, size))) {
        let last = size - 1;
        return Err(failed(format!(
            "it should return ranks 0 to {last} of {size}, in order, not {places:?}"
        )));
    }
    PeerInfo::check_settings(&infos).map(|()| infos)
}
