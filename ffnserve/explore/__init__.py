"""`ffnserve explore`: a page on which to type a sentence, and see what a language model's FFNs do with it."""
