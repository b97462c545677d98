//! Whole programs, and the real software around them.

mod backends;
mod burn;
mod cluster;
mod consumers;
mod doctor;
mod examples;
mod nvidia;
mod on_call;
mod outside;
mod service;
