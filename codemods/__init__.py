"""Rules that find hazardous batch producers, and the rewrites that fix them."""
