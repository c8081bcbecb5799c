"""Whisper's features as a graph, so that both runtimes take a sound as it is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patcher.errors import PatcherError, summarize
from patcher.report.findings import Finding
from patcher.runtime.schedule import LOG_MEL
from patcher.sources.subject import Subject
from patcher.tasks.plan import Part

_DECADES = 8  # of power below the loudest, at which the features are cut off
_TOLERANCE = 1e-3


class LogMel(nn.Module):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.rate, self.window = extractor.sampling_rate, extractor.n_samples
        self._frame, self._hop = extractor.n_fft, extractor.hop_length
        self._filters = torch.tensor(np.asarray(extractor.mel_filters).T).float()

    def forward(self, samples: Tensor) -> dict[str, Tensor]:
        window = torch.hann_window(self._frame)
        spectra = torch.stft(samples, self._frame, self._hop, window=window, return_complex=True)
        power = (spectra.real.square() + spectra.imag.square())[..., :-1]
        levels = (self._filters @ power).clamp(min=1e-10).log10()
        return {"features": torch.maximum(levels, levels.max() - _DECADES) / 4 + 1}

    def sound(self, further: int = 0) -> Tensor:
        """Noise that ends in silence, and is so many samples longer than a window."""
        noise = torch.randn(self.window // 3, generator=torch.Generator().manual_seed(further))
        return nn.functional.pad(noise / 10, (0, self.window + further - len(noise)))[None]

    def part(self) -> Part:
        subject = Subject(self, (self.sound(),), (self.sound(self.rate + 77),))
        return Part(LOG_MEL, subject, takes_random_inputs=False, is_glue=True)


def log_mel_of(model: Any) -> tuple[LogMel | None, list[Finding]]:
    """For a model that takes these features, and came with their settings."""
    from transformers import WhisperFeatureExtractor

    if not (model.name_or_path and hasattr(model.config, "num_mel_bins")):
        return None, []
    try:
        stored, _ = WhisperFeatureExtractor.get_feature_extractor_dict(
            model.name_or_path, revision=getattr(model, "hub_revision", None)
        )
        if (kind := stored.get("feature_extractor_type")) != WhisperFeatureExtractor.__name__:
            raise PatcherError(f"the runtime has no {kind}")
        ours = LogMel(own := WhisperFeatureExtractor.from_dict(stored))
        sound = ours.sound()[0, : ours.window // 3].numpy()
        wanted = own(sound, sampling_rate=ours.rate, return_tensors="pt").input_features
        found = ours(ours.sound())["features"]
        if found.shape != wanted.shape or (found - wanted).abs().max() > _TOLERANCE:
            raise PatcherError("the runtime's features differ from those of the model's extractor")
    except (OSError, PatcherError) as error:
        message = "no feature settings were written, so the files take features and not sound"
        return None, [Finding("no-tokenizer", message, "warning", why=summarize(error))]
    return ours, []
