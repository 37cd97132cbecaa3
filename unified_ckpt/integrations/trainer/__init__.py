"""The Transformers Trainer. Its private methods are touched only in this package."""
