/* Named by cudnnGetProperty, which is not bound. */
#pragma once
typedef int libraryPropertyType;
