"""What every layer uses: errors, modes, caches, offsets, row indices and plans of copies."""
