-- The README sits above nbs/, so its links to pages become links to the notebooks.
function Link(link)
  if not FORMAT:match("html") and not link.target:match("^%a+:") and not link.target:match("^#") then
    link.target = "nbs/" .. link.target:gsub("^%./", ""):gsub("%.html", ".ipynb"):gsub("%.md$", ".ipynb")
  end
  return link
end
