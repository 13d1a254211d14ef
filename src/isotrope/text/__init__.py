"""From files and Hub data sets to shuffled contexts of token ids."""
