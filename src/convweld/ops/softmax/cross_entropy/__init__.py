"""Cross-entropy, on the tiles and sums of logsumexp."""
