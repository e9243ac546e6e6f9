"""Published models in jaxnn against the libraries that made them, from raw texts, images and sound.

    python experiments/published/pretrained.py [NAME ...]

It needs the extra `bench` and the program espeak-ng, and downloads the models.
"""

import subprocess
import sys
import tempfile
from functools import partial

import jax
import numpy as np
import timm
import torch
import transformers
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_sample_images

import jaxnn
from jaxnn import hub

NAMES = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-cased-distilled-squad",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "openai/whisper-base",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
]
TEXTS = [
    "The capital of France is",
    "Once",
    "Zoë's network learns 3 things by changing its weights!",
]
PHOTOS = [Image.fromarray(array) for array in load_sample_images().images]
PHOTOS[1] = PHOTOS[1].crop((100, 0, 401, 427))
BEAM_OPTIONS = [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0, "no_repeat_ngram_size": 2}]
CHATS = [
    [{"role": "user", "content": text}]
    for text in ("Name a colour.", "What is the capital of Peru?")
]


def predict(loaded, x):
    return np.asarray(jaxnn.predict(loaded.model, loaded.params, x, state=loaded.state))


def reference(name, loaded):
    kind = getattr(transformers, loaded.config["architectures"][0])
    return kind.from_pretrained(name, dtype=torch.float32)


def outputs(result):
    if "start_logits" in result:
        return torch.stack([result.start_logits, result.end_logits], dim=-1).numpy()
    return result["logits" if "logits" in result else "last_hidden_state"].numpy()


def differences_on_images(name, loaded):
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        expected = model(torch.stack([transform(photo) for photo in PHOTOS])).numpy()
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        expected = outputs(reference(name, loaded)(**processor(PHOTOS, return_tensors="pt")))
    return [predict(loaded, loaded.prepare(PHOTOS)) - expected]


def differences_on_texts(name, loaded):
    """Ours in one batch, and theirs one at a time."""
    if name.startswith(("sentence-transformers/", "intfloat/")):
        expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
        return [predict(loaded, loaded.encode(TEXTS)) - expected]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), reference(name, loaded)
    pairs = TEXTS[::-1] if "squad" in name or "cross-encoder" in name else None
    found, gaps = predict(loaded, loaded.encode(TEXTS, pairs)), []
    for i, text in enumerate(TEXTS):
        expected = outputs(model(**tokenizer(text, pairs and pairs[i], return_tensors="pt")))[0]
        gaps.append(found[i, : len(expected)] - expected)
    if tokenizer.chat_template:
        text = jaxnn.generate(
            loaded.model, loaded.params, loaded.chat(CHATS), steps=16, stop=loaded.stop
        )
        for chat, ids, length in zip(CHATS, text.values, text.lengths, strict=True):
            prompt = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            reply = model.generate(**prompt, max_new_tokens=16, do_sample=False)
            assert reply[0].tolist() == ids[:length].tolist(), "the chats differ"
    return gaps


def spoken(text):
    """At 16 kHz, which is the one rate that transformers takes."""
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run(["espeak-ng", "-w", file.name, text], check=True)
        rate, wave = wavfile.read(file.name)
    return np.float32(resample_poly(wave / 2**15, 16_000, rate))


def differences_on_translations(name, loaded):
    """The tokens of an encoder-decoder must be the same, with beams too. Compares the logits."""
    model, processor = reference(name, loaded), transformers.AutoProcessor.from_pretrained(name)
    if is_speech := "whisper" in name:
        raw = [spoken(text) for text in TEXTS]
        source, options = loaded.prepare_audio(raw, 16_000), {"language": "en"}
    else:
        raw = [f"translate English to German: {text}" for text in TEXTS]
        source, options = loaded.encode(raw), {}
    given = {"source": source}
    options |= {"max_new_tokens": 24, "return_dict_in_generate": True}
    generate = partial(
        jaxnn.generate, loaded.model, loaded.params, [loaded.start], given=given, steps=24
    )
    text = generate(**loaded.generation)
    searched = [generate(beams=4, **loaded.generation | extra) for extra in BEAM_OPTIONS]
    found, gaps = predict(loaded, given | {"ids": text}), []
    for i, (each, length) in enumerate(zip(raw, text.lengths, strict=True)):
        inputs = processor(
            each, return_tensors="pt", **{"sampling_rate": 16_000} if is_speech else {}
        )
        reply = model.generate(**inputs, **options)
        assert reply.sequences[0].tolist() == text.values[i, :length].tolist(), "the texts differ"
        expected = model(**inputs, decoder_input_ids=reply.sequences).logits[0].numpy()
        gaps.append(found[i, :length] - expected)
        for extra, best in zip(BEAM_OPTIONS, searched, strict=True):
            theirs = model.generate(**inputs, num_beams=4, **options, **extra).sequences[0].tolist()
            assert theirs == best.values[i, : best.lengths[i]].tolist(), "the beams differ"
    return gaps


print("| Model | Largest difference |\n|---|---|")
for name in sys.argv[1:] or NAMES:
    loaded = hub.load(name)
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        differences = differences_on_texts if loaded.tokenizer else differences_on_images
        gaps = (differences_on_translations if loaded.start else differences)(name, loaded)
    print(f"| `{name}` | {(largest := max(abs(gap).max() for gap in gaps)):.1e} |", flush=True)
    assert largest < 1e-3
