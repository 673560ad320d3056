#pragma once

// The lines that say what a run did besides moving tensors.

#include <span>
#include <string>
#include <vector>

namespace restride::checkpoint {

struct ModelFolder;

using Notes = std::vector<std::string>;

/// "`what`: 49 tensors, as 'h.*.ln_1.weight', ...". Nothing if there are none.
void note_names(Notes& notes, const std::string& what, std::string_view noun,
                std::span<const std::string> names);
void note_tensors(Notes& notes, const std::string& what, std::span<const std::string> names);
/// What the formats could not give, and with `drops_items` the values that are no tensors.
void note_left_out(Notes& notes, const ModelFolder& model, bool drops_items);
void note_inferred_shapes(Notes& notes, const ModelFolder& model);
void note_files(Notes& notes, const ModelFolder& model);

}  // namespace restride::checkpoint
