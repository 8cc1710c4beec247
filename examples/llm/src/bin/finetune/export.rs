//! Making the output folder a model that `serve`, `finetune` and Hugging Face's libraries load.
//!
//! Rank 0 writes it, a few tensors at a time, so it needs no room for the whole model.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::TempDir;
use unisono::Comm;
use unisono::train::Part;
use unisono_llm::model::layout::Layout;
use unisono_llm::pretrained::{CONFIG, Pretrained, WEIGHTS, read_json};

use crate::state::State;
use crate::team::fail_together;

/// The prefix of the temporary folder in which the files are written.
const UNFINISHED: &str = ".finetune-unfinished-";
/// The tensors that begin within so many bytes of the file are gathered together.
const GATHERED_BYTES: usize = 32 << 20;

/// Collective.
pub async fn export(
    comm: &mut Comm,
    folder: &Path,
    pretrained: &Pretrained,
    state: &State,
) -> Result<()> {
    let weights = Layout::for_serving(&pretrained.config, 1).weights;
    let (shapes, mut end) =
        (BTreeMap::from_iter(weights.into_iter().map(|it| (it.name, it.shape))), 0);
    let tensors = Vec::from_iter(shapes.into_iter().map(|(name, shape)| {
        let start = end;
        end += size_of::<f32>() * shape.iter().product::<usize>();
        (name, TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) })
    }));
    let failed = || format!("cannot write the model in {folder:?}");
    let writer = (comm.rank() == 0).then(|| Writer::new(folder, pretrained, &tensors));
    let mut writer = fail_together(comm, writer.transpose().with_context(failed)).await?;

    let own = state.lend_weights()?;
    let group = |it: &(String, TensorInfo)| it.1.data_offsets.0 / GATHERED_BYTES;
    for tensors in tensors.chunk_by(|first, second| group(first) == group(second)) {
        let sources = Vec::from_iter(own.sources_of(|name| tensors.iter().any(|it| it.0 == name)));
        let mut wholes = Vec::new();
        for (name, TensorInfo { shape, .. }) in tensors.iter().filter(|_| writer.is_some()) {
            wholes.push((Part::whole(name, &shape[..])?, vec![0.0_f32; shape.iter().product()]));
        }
        let mut targets = Vec::from_iter(wholes.iter_mut().map(|(part, it)| part.target(it)));
        comm.reshard(&sources, &mut targets).await?;
        let append = |it: &mut Writer| {
            wholes.iter().try_for_each(|whole| it.weights.write_all(bytemuck::cast_slice(&whole.1)))
        };
        fail_together(comm, writer.as_mut().map_or(Ok(()), append).with_context(failed)).await?;
    }
    fail_together(comm, writer.map_or(Ok(()), Writer::finish).with_context(failed)).await
}

/// Whenever the process or the machine stops, the folder has each old file or the whole new one.
struct Writer {
    folder: PathBuf,
    unfinished: TempDir,
    weights: File,
}

impl Writer {
    /// Writes all but the tensors' values.
    fn new(
        folder: &Path,
        pretrained: &Pretrained,
        tensors: &[(String, TensorInfo)],
    ) -> Result<Writer> {
        // Remove what a killed rank has left. If that rank was only frozen, it then has no file to
        // rename over the newer one.
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(UNFINISHED.as_bytes()) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        let unfinished = tempfile::Builder::new().prefix(UNFINISHED).tempdir_in(folder)?;
        for (&name, source) in &pretrained.files {
            let bytes = if name == CONFIG {
                config(source, pretrained.config.is_tied)?
            } else {
                fs::read(source)?
            };
            fs::write(unfinished.path().join(name), bytes)?;
        }
        let notes = HashMap::from([("format".into(), "pt".into())]);
        let mut header = serde_json::to_vec(&Metadata::new(Some(notes), tensors.into())?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut weights = File::create(unfinished.path().join(WEIGHTS))?;
        weights.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        Ok(Writer { folder: folder.into(), unfinished, weights })
    }

    fn finish(self) -> Result<()> {
        for entry in fs::read_dir(&self.unfinished)?.collect::<Result<Vec<_>, _>>()? {
            File::open(entry.path())?.sync_all()?;
            fs::rename(entry.path(), self.folder.join(entry.file_name()))?;
        }
        Ok(File::open(&self.folder)?.sync_all()?)
    }
}

/// `transformers` rounds the weights to the type that the configuration names, which would undo most of
/// a short fine-tuning. Its older versions also replace a head that the configuration wrongly calls tied.
fn config(source: &Path, is_tied: bool) -> Result<Vec<u8>> {
    let mut config = read_json(source)?;
    config["tie_word_embeddings"] = is_tied.into();
    for key in ["dtype", "torch_dtype"] {
        config.get_mut(key).into_iter().for_each(|it| *it = "float32".into());
    }
    Ok(serde_json::to_vec_pretty(&config)?)
}
