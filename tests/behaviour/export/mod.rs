//! What receivers, files and profilers get.

mod deployments;
mod histograms;
mod nvtx;
mod outages;
mod own_exporter;
mod prometheus_text;
mod propagation;
mod strict_backends;
mod timeline;
mod wire;
