"""Writes embeddings.pt: for each model folder on the command line, its embeddings of a few sentences."""

import sys

import torch
from sentence_transformers import SentenceTransformer

sentences = ["w1 w2 w3", "w40 w7", "w11 w12 w13 w14"]
models = [SentenceTransformer(folder, device="cpu") for folder in sys.argv[1:]]
torch.save([model.encode(sentences, convert_to_tensor=True) for model in models], "embeddings.pt")
