#define LANES 4
#define STEP 4
#define NAME loops_portable

#include "client/mx/fp8.h"
#include "client/mx/loops/vectors.h"

INLINE BitsVector widen_bytes(const uint8_t *bytes) {
    return (BitsVector){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE FloatVector repeat_quad(const float *quad) {
    return load_floats(quad);
}

INLINE void expand(const uint8_t *bytes, FloatVector pair[2]) {
    for (size_t half = 0; half < 2; half++, bytes += LANES)
        pair[half] = (FloatVector){fp8_elements[bytes[0]], fp8_elements[bytes[1]], fp8_elements[bytes[2]],
                                   fp8_elements[bytes[3]]} /
                     256;
}

#include "client/mx/loops/body.h"
