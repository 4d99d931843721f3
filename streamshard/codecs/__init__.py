"""Encoders and decoders of field values, selected by the extension of the field."""
