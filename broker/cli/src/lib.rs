//! The `dormouse` command.
