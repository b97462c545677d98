//! What receivers, files and profilers get.

mod deployments;
mod nvtx;
mod outages;
mod own_exporter;
mod propagation;
mod strict_backends;
mod timeline;
mod wire;
