//! The native part of the Python package: `torch.distributed`'s calls on [`unisono::raw`].
//!
//! It never links libtorch. It reads a tensor's address, length and type through Python, so one wheel
//! serves every version of PyTorch. A call takes these steps:
//!
//! 1. [`team`] gets the arguments of a method of `ProcessGroup`.
//! 2. [`plan`] checks them, and says which of the library's calls to make on which tensors.
//! 3. [`staging`] gives each side of such a call one run of bytes, by copying if it must.
//! 4. [`issue`] makes the calls, on the host or on a [`cuda`] stream.
//! 5. A [`call::Call`] waits for them. Until somebody has, its team keeps it among the [`pending`] ones.
//!
//! No thread waits for a peer or for a lock while it holds the GIL, and the library's own threads never
//! take the GIL.

mod arguments;
mod call;
mod caller;
mod connect;
mod cuda;
mod failure;
mod handle;
mod issue;
mod memory;

mod pending;
mod plan;
mod staging;
mod store;
mod team;
mod tensor;
mod waiting;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        connect::{connect, connect_through, status},
        handle::Handle,
        memory::Block,
        store::Store,
        team::Team,
        waiting::note_fork,
    };
}
