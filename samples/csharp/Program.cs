// Runs a model that takes a vector of floats, x, and gives another, y, on Kiln.
using System.Globalization;
using Kiln.ML.OnnxRuntime.EP.Kiln;

if (args.Length < 3)
{
    Console.Error.WriteLine("Usage: HelloKiln ONNXRUNTIME_LIBRARY MODEL NUMBER...");
    return 2;
}
try
{
    float[] x = [.. args[2..].Select(text => float.Parse(text, CultureInfo.InvariantCulture))];
    using var ort = new OnnxRuntime(args[0]);
    ort.RegisterProvider(KilnEp.GetEpName(), KilnEp.GetLibraryPath());
    nint session = ort.Open(args[1], KilnEp.GetEpName(), "kiln_precision", "strict");
    Console.WriteLine(string.Join(" ", ort.Run(session, "x", x, "y").Select(y => y.ToString(CultureInfo.InvariantCulture))));
    return 0;
}
catch (Exception error)
{
    Console.Error.WriteLine(error.Message);
    return 1;
}
