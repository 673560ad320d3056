#pragma once

#define RESTRIDE_API __attribute__((visibility("default")))
