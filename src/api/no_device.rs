//! What stands in for `device.rs` in a build without GPU support, where no buffer can be on a GPU.

use std::rc::Rc;

use super::Comm;
use super::issue::{Issued, Issuing};
use super::request::Request;
use crate::buffer::RawBuffer;
use crate::call::Signature;
use crate::p2p::{DeviceTransfer, P2pCall};
use crate::team::Task;

pub(super) enum DeviceCall {}

impl DeviceCall {
    pub fn new(_: &mut [Option<RawBuffer>; 2]) -> Option<DeviceCall> {
        None
    }

    pub fn enqueue(&mut self, _: Issuing, _: Signature, _: Task) -> Issued {
        match *self {}
    }

    pub fn transfer(&self, _: &Issuing, _: &P2pCall) -> Result<Rc<dyn DeviceTransfer>, String> {
        match *self {}
    }

    pub fn launch(self, _: &Comm, _: Request) -> Request {
        match self {}
    }
}
