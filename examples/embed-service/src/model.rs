//! candle's BERT, as it comes, with the pooling that sentence-transformers uses.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use hf_hub::HFClientSync;
use tokenizers::Tokenizer;
use tracing_gpu::Stream;

use crate::Result;

pub type Tokens = Vec<u32>;
pub type Embedding = Vec<f32>;

pub struct Model {
    pub stream: Stream,
    pub max_tokens: usize,
    bert: BertModel,
    tokenizer: Tokenizer,
}

#[cfg(feature = "cuda")]
fn open_device() -> Result<(Device, Stream)> {
    let device = Device::new_cuda(0).map_err(|error| format!("cannot use GPU 0: {error}"))?;
    let stream = Stream::new(&device.as_cuda_device()?.cuda_stream()).named("candle");
    Ok((device, stream))
}

#[cfg(not(feature = "cuda"))]
fn open_device() -> Result<(Device, Stream)> {
    Ok((Device::Cpu, Stream::host()))
}

fn locate(model: &str, file: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() {
        return Ok(folder.join(file));
    }
    if folder.has_root() || model.starts_with('.') {
        return Err("there is no such folder".into());
    }
    let (owner, name) = hf_hub::split_id(model);
    let found = HFClientSync::new()?.model(owner, name).download_file().filename(file).send();
    Ok(found.map_err(|error| format!("it is no folder, and the download failed: {error}"))?)
}

fn read<T>(model: &str, file: &str, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let parsed = locate(model, file).and_then(|path| parse(fs::read(path)?));
    Ok(parsed.map_err(|error| format!("{file} of the model {model:?}: {error}"))?)
}

impl Model {
    pub fn load(name: &str) -> Result<Self> {
        let (device, stream) = open_device()?;
        let config: Config = read(name, "config.json", |json| Ok(serde_json::from_slice(&json)?))?;
        let mut tokenizer = read(name, "tokenizer.json", Tokenizer::from_bytes)?;
        // A text that is too long is refused, and not cut short unnoticed.
        tokenizer.with_padding(None).with_truncation(None)?;
        let bert = read(name, "model.safetensors", |weights| {
            let weights = VarBuilder::from_buffered_safetensors(weights, DType::F32, &device)?;
            Ok(BertModel::load(weights, &config)?)
        })?;
        Ok(Self { stream, max_tokens: config.max_position_embeddings, bert, tokenizer })
    }

    pub fn device_name(&self) -> &'static str {
        if self.bert.device.is_cuda() { "GPU" } else { "CPU" }
    }

    pub fn tokenize(&self, text: &str) -> Result<Tokens> {
        Ok(self.tokenizer.encode_fast(text, true)?.get_ids().to_vec())
    }

    /// The mean of each text's token vectors, scaled to length 1.
    pub fn embed(&self, texts: &[&Tokens]) -> Result<Vec<Embedding>> {
        let longest = texts.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
        let padded = |cell: fn(Option<&u32>) -> u32| {
            let cells =
                texts.iter().flat_map(|text| (0..longest).map(move |at| cell(text.get(at))));
            Tensor::from_vec(cells.collect(), (texts.len(), longest), &self.bert.device)
        };
        let (ids, mask) =
            (padded(|id| id.copied().unwrap_or(0))?, padded(|id| id.is_some().into())?);
        let vectors = self.bert.forward(&ids, &ids.zeros_like()?, Some(&mask))?;

        let _pool = tracing::info_span!("pool").entered();
        let sums = vectors.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
        Ok(sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?.to_vec2()?)
    }
}
