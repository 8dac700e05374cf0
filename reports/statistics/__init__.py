"""Paired differences, their intervals and the effects of a grid."""
