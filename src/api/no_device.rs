//! What stands in for `device.rs` in a build without GPU support, where no buffer can be on a GPU.

use std::rc::Rc;

use super::request::Request;
use super::{Comm, DeviceTask};
use crate::buffer::{Memory, RawBuffer};
use crate::call::Signature;
use crate::engine::RequestId;
use crate::p2p::{DeviceTransfer, P2pCall};
use crate::team::{Task, Team};

pub(super) enum DeviceCall {}

impl DeviceCall {
    pub fn new(_: &mut [Option<RawBuffer>; 2]) -> Option<DeviceCall> {
        None
    }

    pub fn convert(&mut self, _: &Team, _: RequestId, _: &Signature, _: Task) -> DeviceTask {
        match *self {}
    }

    pub fn transfer(
        &self,
        _: &Team,
        _: &Rc<Memory>,
        _: &P2pCall,
    ) -> Result<Rc<dyn DeviceTransfer>, String> {
        match *self {}
    }

    pub fn launch(self, _: &Comm, _: Request) -> Request {
        match self {}
    }
}

#[cfg(feature = "candle")]
impl<T> super::Op<T> {
    pub(crate) fn enqueued_if_prompt(self) -> (Self, Option<super::Op<()>>) {
        (self, None)
    }
}
