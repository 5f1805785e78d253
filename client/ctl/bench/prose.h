/* Ordinary text on several subjects. A model routes random tokens far less steadily than it routes language.
 */
#pragma once

extern const char bench_prose[];
