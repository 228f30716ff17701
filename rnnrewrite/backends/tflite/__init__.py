"""TFLite flatbuffers, for LiteRT."""
