/* The micro:bit v1; the v2 has more of both, at the same addresses. The upper half of its flash is left for data. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 128K
  RAM : ORIGIN = 0x20000000, LENGTH = 16K
}
