"""Converting the tensors of model files, a part at a time.

`files` and `folder` read the headers and make a plan, which is a list of steps for each new file.
A step copies or casts a tensor (`steps`), quantizes one (`quantizing`) or decodes one (`layouts`,
`decoding`). `conversion` then shares the steps among threads and writes what they give.
"""
