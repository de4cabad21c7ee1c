"""What the rules know about a file: names, data flow, rows, and where a batch goes."""
