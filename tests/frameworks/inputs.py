"""A tiny model and data for it, as files that any framework opens with no network."""

import json
import random

import tokenizers
import torch
import transformers

SPECIAL = ["<pad>", "</s>", "<unk>", "<s>"]
WORDS = [f"w{number}" for number in range(49)]
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def write_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "eos_token", "unk_token", "bos_token"), SPECIAL))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT_TEMPLATE, **special)
    tokenizer.save_pretrained(folder)


def write_llama(folder):
    """Its sizes do not divide evenly among the ranks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(SPECIAL + WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
    # The dropout is that of a reward model's head. Other ranks would draw other masks.
    config = transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.2, summary_dropout_prob=0.0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    write_tokenizer(folder)


def write_rows(file, columns, count=48):
    """Texts of one length, so that a mean over tokens does not depend on how the ranks share a batch."""
    chance = random.Random(0)
    rows = [{column: " ".join(chance.choices(WORDS, k=4)) + " " for column in columns} for _ in range(count)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_bert(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, **no_dropout, vocab_size=len(SPECIAL + WORDS), initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(folder)
    write_tokenizer(folder)


def zero3_config():
    """With no persistent parameters: those stay whole, and in a tiny model that would be all of them."""
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"]
    zero = {
        "stage": 3,
        "reduce_bucket_size": 5000,
        "stage3_prefetch_bucket_size": 500,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    return {**dict.fromkeys([*automatic, "gradient_clipping"], "auto"), "zero_optimization": zero}
