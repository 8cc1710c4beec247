//! Which of the library's calls a call of `torch.distributed` becomes.
//!
//! The choice rests only on what all ranks know, such as the lengths in the list of an `all_gather`.
//! The library checks the rest: the root, and that the lengths fit each other.

use pyo3::prelude::*;
use smallvec::smallvec;
use unisono::Counts;
use unisono::raw::{Collective, Descriptor};

use crate::arguments::{Options, Reduction};
use crate::failure::invalid;
use crate::tensor::{Device, Dtype, Tensor, Tensors};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Collective(Collective),
    Send { to: usize, tag: u64 },
    Recv { from: Option<usize>, tag: u64 },
}

/// The tensors of a call. Those of one list count as one buffer, in which each follows the one before.
pub enum Data<'py> {
    None,
    One { tensor: Tensor<'py>, is_read: bool, is_written: bool },
    Two { inputs: Tensors<'py>, outputs: Tensors<'py> },
}

pub struct Plan<'py> {
    pub kind: Kind,
    pub data: Data<'py>,
    pub reduction: Option<Reduction<'py>>,
    root: Option<usize>,
    send_counts: Option<Counts>,
    recv_counts: Option<Counts>,
}

/// This rank's place in its team.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

impl<'py> Plan<'py> {
    fn new(kind: Kind, data: Data<'py>) -> Plan<'py> {
        Plan { kind, data, reduction: None, root: None, send_counts: None, recv_counts: None }
    }

    fn in_place(kind: Kind, tensor: Tensor<'py>, is_read: bool, is_written: bool) -> Plan<'py> {
        Plan::new(kind, Data::One { tensor, is_read, is_written })
    }

    /// At least one of the lists has a tensor.
    fn between(kind: Collective, inputs: Tensors<'py>, outputs: Tensors<'py>) -> PyResult<Self> {
        let mut all = inputs.iter().chain(&outputs);
        let first = all.next().expect("a call has a tensor");
        let differs =
            |it: &&Tensor| !it.dtype.object.is(&first.dtype.object) || it.device != first.device;
        if let Some(other) = all.find(differs) {
            let [first, other] =
                [first, other].map(|it| format!("{} on {}", it.dtype.object, it.device));
            return Err(invalid(format!(
                "one tensor is {first} and another {other}. Make them alike"
            )));
        }
        Ok(Plan::new(Kind::Collective(kind), Data::Two { inputs, outputs }))
    }

    fn reducing(self, options: &Options<'py>) -> PyResult<Self> {
        let reduction = self.dtype().map(|dtype| options.reduction(dtype)).transpose()?;
        Ok(Plan { reduction, ..self })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<'py>> {
        let inputs = if let Data::Two { inputs, .. } = &self.data { &inputs[..] } else { &[] };
        inputs.iter().chain(self.outputs())
    }

    pub fn dtype(&self) -> Option<&'static Dtype> {
        self.tensors().next().map(|it| it.dtype)
    }

    pub fn device(&self) -> Device {
        self.tensors().next().map_or(Device::Cpu, |it| it.device)
    }

    /// What PyTorch calls the result of the call.
    pub fn outputs(&self) -> &[Tensor<'py>] {
        match &self.data {
            Data::None => &[],
            Data::One { tensor, .. } => std::slice::from_ref(tensor),
            Data::Two { outputs, .. } => outputs,
        }
    }

    /// The call, but for its buffers.
    pub fn describe(&self, label: &'static str) -> Descriptor<'_> {
        let mut call = match self.kind {
            Kind::Collective(collective) => Descriptor::collective(collective),
            Kind::Send { to, tag } => Descriptor::send(to, tag),
            Kind::Recv { from: Some(from), tag } => Descriptor::recv(from, tag),
            Kind::Recv { from: None, tag } => Descriptor::recv_any(tag),
        };
        if let Some(dtype) = self.dtype() {
            call = call.element(dtype.element);
        }
        if let Some(reduction) = &self.reduction {
            call = call.operator(reduction.operator);
        }
        if let Some(root) = self.root {
            call = call.root(root);
        }
        if let Some(counts) = &self.send_counts {
            call = call.send_counts(counts);
        }
        if let Some(counts) = &self.recv_counts {
            call = call.recv_counts(counts);
        }
        call.label(label)
    }

    pub fn barrier() -> Plan<'py> {
        Plan::new(Kind::Collective(Collective::Barrier), Data::None)
    }

    pub fn message(kind: Kind, tensor: Tensor<'py>) -> Plan<'py> {
        let is_send = matches!(kind, Kind::Send { .. });
        Plan::in_place(kind, tensor, is_send, !is_send)
    }

    pub fn allreduce(tensor: Tensor<'py>, options: &Options<'py>) -> PyResult<Self> {
        Plan::in_place(Kind::Collective(Collective::Allreduce), tensor, true, true)
            .reducing(options)
    }

    /// From one tensor into one tensor.
    pub fn allgather_single(output: Tensor<'py>, input: Tensor<'py>) -> PyResult<Self> {
        Plan::between(Collective::Allgather, smallvec![input], smallvec![output])
    }

    /// From one tensor into one tensor.
    pub fn reduce_scatter_single(
        output: Tensor<'py>,
        input: Tensor<'py>,
        options: &Options<'py>,
    ) -> PyResult<Self> {
        let (inputs, outputs) = (smallvec![input], smallvec![output]);
        Plan::between(Collective::ReduceScatter, inputs, outputs)?.reducing(options)
    }
}

impl Place {
    pub fn broadcast<'py>(self, tensor: Tensor<'py>, root: usize) -> Plan<'py> {
        let (kind, is_root) = (Kind::Collective(Collective::Broadcast), self.rank == root);
        Plan { root: Some(root), ..Plan::in_place(kind, tensor, is_root, !is_root) }
    }

    pub fn reduce<'py>(self, tensor: Tensor<'py>, options: &Options<'py>) -> PyResult<Plan<'py>> {
        let (kind, root) = (Kind::Collective(Collective::Reduce), options.root()?);
        let plan = Plan::in_place(kind, tensor, true, self.rank == root);
        Plan { root: Some(root), ..plan }.reducing(options)
    }

    pub fn allgather<'py>(self, outputs: Tensors<'py>, input: Tensor<'py>) -> PyResult<Plan<'py>> {
        let recv_counts = self.uneven_counts("output", &outputs)?;
        let kind =
            if recv_counts.is_some() { Collective::Allgatherv } else { Collective::Allgather };
        Ok(Plan { recv_counts, ..Plan::between(kind, smallvec![input], outputs)? })
    }

    pub fn reduce_scatter<'py>(
        self,
        output: Tensor<'py>,
        inputs: Tensors<'py>,
        options: &Options<'py>,
    ) -> PyResult<Plan<'py>> {
        let send_counts = self.uneven_counts("input", &inputs)?;
        let kind = match send_counts {
            Some(_) => Collective::ReduceScatterv,
            None => Collective::ReduceScatter,
        };
        Plan { send_counts, ..Plan::between(kind, inputs, smallvec![output])? }.reducing(options)
    }

    /// `outputs` is one tensor or a list, and counts only at the root.
    pub fn gather<'py>(
        self,
        outputs: Tensors<'py>,
        input: Tensor<'py>,
        root: usize,
    ) -> PyResult<Plan<'py>> {
        let outputs = self.at_root("output", outputs, root)?;
        let plan = Plan::between(Collective::Gather, smallvec![input], outputs)?;
        Ok(Plan { root: Some(root), ..plan })
    }

    pub fn scatter<'py>(
        self,
        output: Tensor<'py>,
        inputs: Tensors<'py>,
        root: usize,
    ) -> PyResult<Plan<'py>> {
        let inputs = self.at_root("input", inputs, root)?;
        let plan = Plan::between(Collective::Scatter, inputs, smallvec![output])?;
        Ok(Plan { root: Some(root), ..plan })
    }

    /// A rank knows only its own lengths, so even those that look even go as counts.
    pub fn alltoall<'py>(self, outputs: Tensors<'py>, inputs: Tensors<'py>) -> PyResult<Plan<'py>> {
        let send_counts = Some(self.lengths("input", &inputs)?.into());
        let recv_counts = Some(self.lengths("output", &outputs)?.into());
        let plan = Plan::between(Collective::Alltoallv, inputs, outputs)?;
        Ok(Plan { send_counts, recv_counts, ..plan })
    }

    /// Each tensor comes with its split sizes, in rows. A tensor without any is divided evenly.
    pub fn alltoall_single<'py>(
        self,
        (output, output_rows): (Tensor<'py>, &[i64]),
        (input, input_rows): (Tensor<'py>, &[i64]),
    ) -> PyResult<Plan<'py>> {
        let (mut kind, mut send_counts, mut recv_counts) = (Collective::Alltoall, None, None);
        if output_rows.is_empty() && input_rows.is_empty() {
            self.even_rows("input", &input)?;
            self.even_rows("output", &output)?;
        } else {
            kind = Collective::Alltoallv;
            send_counts = Some(self.split("input", &input, input_rows)?);
            recv_counts = Some(self.split("output", &output, output_rows)?);
        }
        let plan = Plan::between(kind, smallvec![input], smallvec![output])?;
        Ok(Plan { send_counts, recv_counts, ..plan })
    }

    fn even_rows(self, name: &str, tensor: &Tensor) -> PyResult<usize> {
        let (rows, size) = (tensor.rows()?, self.size);
        let problem =
            || format!("the {name} has {rows} rows, which {size} ranks cannot share evenly");
        rows.is_multiple_of(size).then_some(rows / size).ok_or_else(|| invalid(problem()))
    }

    fn split(self, name: &str, tensor: &Tensor, sizes: &[i64]) -> PyResult<Counts> {
        let (rows, size) = (tensor.rows()?, self.size);
        let parts = match sizes {
            [] => vec![self.even_rows(name, tensor)?; size],
            _ => sizes.iter().map(|&it| it.try_into().unwrap_or(usize::MAX)).collect(),
        };
        if parts.len() != size || parts.iter().fold(0, |sum, it| it.saturating_add(sum)) != rows {
            return Err(invalid(format!(
                "the {name}'s split sizes are {sizes:?}. It needs {size} that add up to its {rows} rows"
            )));
        }
        let row = tensor.len.checked_div(rows).unwrap_or(0);
        Ok(Vec::from_iter(parts.iter().map(|it| it * row)).into())
    }

    fn lengths(self, name: &str, list: &[Tensor]) -> PyResult<Vec<usize>> {
        let (count, size) = (list.len(), self.size);
        if count != size {
            return Err(invalid(format!(
                "the {name} list has {count} tensors. It needs one for each of {size} ranks"
            )));
        }
        Ok(list.iter().map(|it| it.len).collect())
    }

    /// `None` if all tensors are equally long.
    fn uneven_counts(self, name: &str, list: &[Tensor]) -> PyResult<Option<Counts>> {
        let lengths = self.lengths(name, list)?;
        Ok(lengths.iter().any(|&it| it != lengths[0]).then(|| lengths.into()))
    }

    /// The other ranks do not know the root's lengths, so those must be even.
    fn at_root<'py>(self, name: &str, list: Tensors<'py>, root: usize) -> PyResult<Tensors<'py>> {
        if self.rank != root {
            return Ok(Tensors::new());
        }
        if list.len() != 1 && self.uneven_counts(name, &list)?.is_some() {
            return Err(invalid(format!("the tensors of the {name} list differ in length")));
        }
        Ok(list)
    }
}
