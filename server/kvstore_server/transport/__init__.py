"""The lanes, and who may enter them. They move bytes for the Store, and hold none of its rules."""
