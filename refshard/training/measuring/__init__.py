"""How far apart two aligned runs are, and how far rounding lets them be. Nothing here decides anything."""
