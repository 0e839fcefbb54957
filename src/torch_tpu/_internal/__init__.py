"""The private paths of Google's backend that published programs import."""
