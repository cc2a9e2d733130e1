//! Sends readings from a microcontroller to a Dormouse gateway.
