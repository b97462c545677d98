//! Whole programs, and the real software around them.

mod backends;
mod burn;
mod cluster;
mod consumers;
mod doctor;
mod examples;
mod nvidia;
mod outside;
mod service;
