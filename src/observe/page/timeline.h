/* The report's timeline: a row for the whole job, and a lane for each launcher. The job's time
 * spans are drawn once in SVG, and each bar is a view of one part of that drawing. */
#pragma once

#include "observe/page/html.h"

void timeline_write(const struct html_page *page);
